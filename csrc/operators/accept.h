inline Step accept(const Accept& a) {
  const Index width = a.window.width;
  return for_each_row(a.window.batch, width, 0, [=](Index sequence, float*) {
    std::int32_t* tokens = a.tokens + sequence * a.capacity;
    const std::int32_t* drawn = a.drawn + sequence * width;
    const Index next = Index(a.window.positions[sequence]) + 1, end = a.ends[sequence];
    if (next < 1 || next > end || end > a.capacity) throw std::invalid_argument("a position is outside the tokens");
    const Index count = std::min(width, end - next);
    Index kept = std::min<Index>(1, count);
    while (kept < count && drawn[kept - 1] == tokens[next + kept - 1]) ++kept;
    for (Index at = next + width; at < std::min(end, next + width + kept); ++at) {
      tokens[at] = tokens[std::clamp<Index>(at - a.frame, 0, next - 1)];
    }
    std::copy_n(drawn, count, tokens + next);
    a.window.positions[sequence] += std::int32_t(kept);
  });
}
