constexpr Index kLinearRows = 288;  // Rows in a task: enough to pay for fetching the group's weights.

// Turns a group's gate and up panels into half as many outputs, at the front of the row.
inline void swiglu(float* sums) {
  for (Index i = 0; i < kGroup / 2; i += kLanes) {
    const float* gate = sums + i / kPanel * 2 * kPanel + i % kPanel;
    store(sums + i, load(gate) / (1.0f + exp(-load(gate))) * load(gate + kPanel));
  }
}

inline Step linear(const Linear& a) {
  const Weight& w = a.weight;
  const Index width = w.gated ? kGroup / 2 : kGroup;
  // A small weight's groups are too little work for a task each.
  const Index span = std::max<Index>(1, 65536 / (kGroup * w.inputs * std::min(a.rows, kLinearRows)));
  const Index spans = ceil_div(w.groups, span);
  return {spans * ceil_div(a.rows, kLinearRows), kLinearRows * kGroup, [=](Index task, float* sums) {
            const Index top = task / spans * kLinearRows, rows = std::min(kLinearRows, a.rows - top);
            const Index first = task % spans * span;
            for (Index group = first; group < std::min(w.groups, first + span); ++group) {
              multiply_group(a.x + top * w.inputs, rows, w, group, sums, kGroup);
              const Index count = std::min(width, w.outputs - group * width);
              for (Index r = 0; r < rows; ++r) {
                if (w.gated) swiglu(sums + r * kGroup);
                std::memcpy(a.out + (top + r) * w.outputs + group * width, sums + r * kGroup, count * sizeof(float));
              }
            }
          }};
}
