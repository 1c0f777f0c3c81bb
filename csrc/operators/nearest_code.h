inline Step nearest_code(const NearestCode& a) {
  const Weight& w = a.codebook;
  const Index block = 2 * kTileRows, stride = w.groups * kGroup + kLine;
  return {ceil_div(a.rows, block), block * stride, [=](Index task, float* scores) {
            const Index top = task * block, rows = std::min(block, a.rows - top);
            for (Index group = 0; group < w.groups; ++group) {
              multiply_group(a.vectors + top * w.inputs, rows, w, group, scores + group * kGroup, stride);
            }
            for (Index r = 0; r < rows; ++r) {
              const float* row = scores + r * stride;
              a.out[top + r] = std::int32_t(std::find(row, row + w.outputs - 1, largest(row, w.outputs)) - row);
            }
          }};
}
