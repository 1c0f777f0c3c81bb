constexpr Index kLinearRows = 288;  // Rows in a task: enough to pay for fetching the group's weights.

// Turns a group's gate half and up half into outputs, in place of the gate.
inline void swiglu(float* sums) {
  for (Index i = 0; i < kGroup / 2; i += kLanes) {
    store(sums + i, silu(load(sums + i)) * load(sums + kGroup / 2 + i));
  }
}

inline Step linear(const Linear& a) {
  const Weight& w = a.weight;
  const Index width = w.gated ? kGroup / 2 : kGroup;
  const auto run = [=](Index task, float* sums) {
    const Index top = task / w.groups * kLinearRows, rows = std::min(kLinearRows, a.rows - top);
    const Index group = task % w.groups, count = std::min(width, w.outputs - group * width);
    if (is_integer(w.format)) {
      with_bits(w.format, [&](auto bits) { multiply_group(a.row_codes<bits()>(top), rows, w, group, sums); });
    } else {
      multiply_group(a.x + top * w.inputs, rows, w, group, sums, kGroup);
    }
    for (Index r = 0; r < rows; ++r) {
      if (w.gated) swiglu(sums + r * kGroup);
      std::memcpy(a.out + (top + r) * w.outputs + group * width, sums + r * kGroup, count * sizeof(float));
    }
  };
  const auto source = [=](Index task) {
    return reinterpret_cast<std::uintptr_t>(w.data) + task % w.groups * w.group_bytes;
  };
  return {w.groups * ceil_div(a.rows, kLinearRows), kLinearRows * kGroup, run, a.rows <= 64, source};
}
