inline Step add_bias(const AddBias& a) {
  return for_each_row(a.rows, a.channels / 4, 0, [=](Index row, float*) {
    float* x = a.x + row * a.channels;
    const float *bias = a.bias, *skip = a.skip ? a.skip + row * a.channels : nullptr;
    for_each_vector(a.channels, [&](Index c, auto lanes) {
      store(x + c, load(x + c, lanes) + load(bias + c, lanes) + (skip ? load(skip + c, lanes) : Vec{}), lanes);
    });
  });
}
