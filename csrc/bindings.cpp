// The Python entry points. Each checks type, shape and layout before it keeps a pointer.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <sys/mman.h>

#include <optional>
#include <string>
#include <tuple>

#include "arguments.h"

namespace py = pybind11;
using namespace cov;

namespace {

using Array = py::array;
using FormatName = std::optional<std::string>;                                          // None for floats.
using WeightArrays = std::tuple<Array, std::optional<Array>, Index, bool, FormatName>;  // Groups, bias, outputs, gated.
using CacheArrays = std::tuple<Array, Array, Array>;                                    // Keys, values, page table.
constexpr Index kAny = -1;

// The instruction sets that this processor runs, fastest first.
std::vector<std::pair<std::string, const Kernels*>> find_supported() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) sets.emplace_back("avx512_vnni", &avx512_vnni::kernels);
      sets.emplace_back("avx512", &avx512::kernels);
    }
#ifdef COV_AVX_VNNI
    unsigned a, b, c, d;  // Clang before 18 has no name for this bit.
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4) sets.emplace_back("avx_vnni", &avx_vnni::kernels);
#endif
    sets.emplace_back("avx2", &avx2::kernels);
  }
#endif
  sets.emplace_back("portable", &portable::kernels);
  return sets;
}

// Asked once, because a virtual machine traps every CPUID.
const auto& supported() {
  static const auto sets = find_supported();
  return sets;
}

void require(bool holds, const std::string& message) {
  if (!holds) throw std::invalid_argument(message);
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kHugePage = 2 << 20;
  if (std::align(kHugePage, kHugePage, data, bytes)) madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

// Runs Python's handlers for any signals that have come, and raises what they raise.
void check_signals() {
  const py::gil_scoped_acquire held;
  if (PyErr_CheckSignals()) throw py::error_already_set();
}

// NumPy has no bfloat16, so it arrives as uint16.
Format format_of(const Array& array) {
  const char code = array.dtype().char_();
  require(code == 'f' || code == 'e' || code == 'H', "weights must be float32, float16 or bfloat16");
  return code == 'f' ? Format::f32 : code == 'e' ? Format::f16 : Format::bf16;
}

// It has no 8-bit floats either, so they arrive as int8.
Format cache_format(const Array& array) {
  const char code = array.dtype().char_();
  require(code == 'f' || code == 'e' || code == 'b', "the cache must be float32, float16 or float8_e4m3fn");
  return code == 'b' ? Format::fp8 : format_of(array);
}

Format integer_format(const std::string& name) {
  require(name == "int8" || name == "int4", "the cpu backend has the formats int8 and int4, not " + name);
  return name == "int8" ? Format::int8 : Format::int4;
}

// Of a packed weight's array: floats, or the bytes of its blocks.
std::vector<Index> packed_shape(Index outputs, Index inputs, bool gated, const FormatName& format) {
  const Index groups = ceil_div(outputs, gated ? kGroup / 2 : kGroup);
  if (!format) return {groups, inputs, kGroup};
  const Index bytes = integer_format(*format) == Format::int8 ? sizeof(WeightBlock<8>) : sizeof(WeightBlock<4>);
  return {groups, ceil_div(inputs, kBlock), bytes};
}

class Program {
 public:
  Program(const std::string& instruction_set, int threads) : threads_(std::max(1, threads)) {
    for (const auto& [name, kernels] : supported()) {
      if (name == instruction_set) kernels_ = kernels;
    }
    require(kernels_, "this processor cannot run the instruction set '" + instruction_set + "'");
  }

  void run(Index times, int threads, bool signals) const {
    run_steps(steps_, times, threads, signals ? check_signals : nullptr);
  }

  void slerp(Array start, Array end, Array fractions, Array out) {
    Slerp a{};
    a.start = in<float>("start", start, {kAny, kAny});
    a.fractions = in<float>("fractions", fractions, {kAny});
    a.pairs = start.shape(0), a.size = start.shape(1), a.count = fractions.shape(0);
    a.end = in<float>("end", end, {a.pairs, a.size});
    a.out = inout<float>("out", out, {a.pairs, a.count, a.size});
    steps_.push_back(kernels_->slerp(a));
  }

  void ddim_step(Array sample, Array prediction, float sample_scale, float prediction_scale, Array out,
                 std::optional<Array> noise, float of_clean, float of_sample, float of_noise) {
    const Index size = sample.size();
    steps_.push_back(
        kernels_->ddim_step({in<float>("sample", sample, {size}), in<float>("prediction", prediction, {size}),
                             sample_scale, prediction_scale, inout<float>("out", out, {size}), size,
                             maybe("noise", noise, {size}), of_clean, of_sample, of_noise}));
  }

  void embed(Array tokens, Array positions, WeightArrays table, Array out) {
    Embed a{};
    a.out = inout<float>("out", out, {kAny, kAny});
    a.table = plain_weight(table, out.shape(1));
    a.window = window(positions, out.shape(0));
    a.tokens = in<std::int32_t>("tokens", tokens, {a.window.batch, kAny});
    a.capacity = tokens.shape(1);
    steps_.push_back(kernels_->embed(a));
  }

  void rms_norm(std::optional<Array> update, Array residual, Array scale, float eps, Array out) {
    float* x = inout<float>("residual", residual, {kAny, kAny});
    const Index rows = residual.shape(0), size = residual.shape(1);
    steps_.push_back(kernels_->rms_norm({maybe("update", update, {rows, size}), x, in<float>("scale", scale, {size}),
                                         eps, inout<float>("out", out, {rows, size}), rows, size}));
  }

  void linear(Array x, WeightArrays arrays, Array out, bool prefill) {
    Linear a{};
    a.x = in<float>("x", x, {kAny, kAny});
    a.weight = weight(arrays, x.shape(1));
    a.rows = x.shape(0), a.prefill = prefill, a.codes = &codes_;
    a.out = inout<float>("out", out, {a.rows, a.weight.outputs});
    for (Step& step : kernels_->linear(a)) steps_.push_back(std::move(step));
  }

  void pack(std::vector<Array> matrices, bool gated, FormatName format, std::optional<Array> gains, Array out) {
    require(!matrices.empty(), "a weight needs at least one matrix");
    Pack a{};
    a.inputs = hold("a matrix", matrices[0], {kAny, kAny}).shape(1), a.from = format_of(matrices[0]);
    a.to = format ? integer_format(*format) : a.from;
    a.gains = maybe("gains", gains, {a.inputs});
    std::vector<const void*> rows;
    for (Array& matrix : matrices) {
      require(format_of(hold("a matrix", matrix, {kAny, a.inputs})) == a.from, "the matrices must be of one type");
      for (Index row = 0; row < matrix.shape(0); ++row) rows.push_back(matrix.data(row));
    }
    require(!gated || rows.size() % 2 == 0, "a gated weight needs as many up rows as gate rows");
    const Index outputs = rows.size() / (1 + gated), width = kGroup / (1 + gated);
    a.out = hold("out", out, packed_shape(outputs, a.inputs, gated, format)).mutable_data();
    require(stored_format(out, format) == a.to, "out must be of the matrices' type");
    a.rows.resize(out.shape(0) * kGroup);
    for (Index row = 0; row < Index(rows.size()); ++row) {
      const Index output = row % outputs;
      a.rows[output / width * kGroup + row / outputs * width + output % width] = rows[row];
    }
    steps_.push_back(kernels_->pack(a));
  }

  void rope_cache(Array qkv, Array positions, Array rotation, CacheArrays arrays) {
    RopeCache a{};
    a.qkv = inout<float>("qkv", qkv, {kAny, kAny});
    a.window = window(positions, qkv.shape(0));
    a.cache = cache(arrays, a.window.batch);
    a.query_heads = query_heads(qkv, a.cache);
    a.rotation = in<float>("rotation", rotation, {kAny, a.cache.head_size});
    a.rotations = rotation.shape(0);
    steps_.push_back(kernels_->rope_cache(a));
  }

  void attention(Array qkv, Array positions, CacheArrays arrays, Array out) {
    Attention a{};
    a.threads = threads_;
    a.qkv = in<float>("qkv", qkv, {kAny, kAny});
    a.window = window(positions, qkv.shape(0));
    a.cache = cache(arrays, a.window.batch);
    a.query_heads = query_heads(qkv, a.cache);
    a.out = inout<float>("out", out, {qkv.shape(0), a.query_heads * a.cache.head_size});
    steps_.push_back(kernels_->attention(a));
  }

  void sample(Array logits, Index codes, Array positions, Array seeds, Array settings, Array out) {
    Sample a{};
    a.logits = in<float>("logits", logits, {kAny, kAny});
    a.vocabulary = logits.shape(1), a.codes = codes;
    require(codes >= 1 && codes <= a.vocabulary, "num_codes must be from 1 to the number of logits");
    a.window = window(positions, logits.shape(0));
    a.seeds = in<std::int64_t>("seeds", seeds, {a.window.batch});
    a.settings = in<float>("settings", settings, {a.window.batch, 3});
    a.out = inout<std::int32_t>("out", out, {logits.shape(0)});
    steps_.push_back(kernels_->sample(a));
  }

  void accept(Array drawn, Array tokens, Array positions, Array ends, Index frame) {
    Accept a{};
    a.drawn = in<std::int32_t>("drawn", drawn, {kAny});
    a.window = window(positions, drawn.shape(0));
    a.tokens = inout<std::int32_t>("tokens", tokens, {a.window.batch, kAny});
    a.ends = in<std::int32_t>("ends", ends, {a.window.batch});
    a.capacity = tokens.shape(1), a.frame = frame;
    steps_.push_back(kernels_->accept(a));
  }

  void nearest_code(Array vectors, WeightArrays codebook, Array out) {
    const float* input = in<float>("vectors", vectors, {kAny, kAny});
    const Weight w = plain_weight(codebook, vectors.shape(1));
    const Index rows = vectors.shape(0);
    steps_.push_back(kernels_->nearest_code({input, w, inout<std::int32_t>("out", out, {rows}), rows}));
  }

  void add_bias(Array x, std::optional<Array> skip, Array bias) {
    float* data = inout<float>("x", x, {kAny, kAny});
    const Index rows = x.shape(0), channels = x.shape(1);
    steps_.push_back(kernels_->add_bias(
        {data, maybe("skip", skip, {rows, channels}), in<float>("bias", bias, {channels}), rows, channels}));
  }

  void convolve(Array x, WeightArrays arrays, std::optional<Array> bias, Array out) {
    Convolve a{};
    a.x = in<float>("x", x, {kAny, kAny, kAny, kAny});
    a.batch = x.shape(0), a.channels = x.shape(3), a.threads = threads_;
    a.weight = plain_weight(arrays, 9 * a.channels);
    require(a.weight.format == Format::f32 && !a.weight.bias, "filters must be float32, with their bias apart");
    a.bias = maybe("bias", bias, {a.weight.outputs});
    a.enlarge = out.ndim() == 4 && out.shape(1) > x.shape(1);
    a.height = x.shape(1) << a.enlarge, a.width = x.shape(2) << a.enlarge;
    a.out = picture_out(out, {a.batch, a.height, a.width, a.weight.outputs});
    require(a.out != a.x, "a convolution cannot work in place");
    steps_.push_back(kernels_->convolve(a));
  }

  void group_norm(Array x, std::optional<Array> shift, Array weight, Array bias, double eps, Index groups, bool silu,
                  Array out) {
    GroupNorm a{};
    a.x = in<float>("x", x, {kAny, kAny, kAny});
    a.batch = x.shape(0), a.pixels = x.shape(1), a.channels = x.shape(2), a.groups = groups, a.eps = eps, a.silu = silu;
    require(groups > 0 && a.channels % groups == 0, "the groups must divide the channels");
    a.shift = maybe("shift", shift, {a.channels});
    a.weight = in<float>("weight", weight, {a.channels}), a.bias = in<float>("bias", bias, {a.channels});
    a.out = picture_out(out, {a.batch, a.pixels, a.channels});
    for (Step& step : kernels_->group_norm(a)) steps_.push_back(std::move(step));
  }

 private:
  using Shape = const std::vector<Index>&;

  // Checks the layout, and keeps the array alive as long as the program.
  Array& hold(const char* name, Array& array, Shape shape, Index strided_axes = 0) {
    bool fits = array.ndim() == Index(shape.size());
    for (Index axis = 0; fits && axis < array.ndim(); ++axis) {
      const Index wanted = shape[axis];
      fits = wanted == kAny ? array.shape(axis) > 0 : array.shape(axis) == wanted;
    }
    if (!fits) {
      throw std::invalid_argument(
          py::str("{} has shape {}, not {} (-1 is any size above 0)").format(name, array.attr("shape"), shape));
    }
    for (Index axis = array.ndim() - 1, bytes = array.itemsize(); axis >= strided_axes; bytes *= array.shape(axis--)) {
      fits &= array.shape(axis) == 1 || array.strides(axis) == bytes;
    }
    if (!fits) throw std::invalid_argument(std::string(name) + " must be contiguous");
    held_.push_back(array);
    return array;
  }

  template <class T>
  const T* in(const char* name, Array& array, Shape shape) {
    if (!array.dtype().equal(py::dtype::of<T>())) {
      throw std::invalid_argument(py::str("{} must be {}, not {}").format(name, py::dtype::of<T>(), array.dtype()));
    }
    return static_cast<const T*>(hold(name, array, shape).data());
  }

  template <class T>
  T* inout(const char* name, Array& array, Shape shape) {
    in<T>(name, array, shape);
    return static_cast<T*>(array.mutable_data());
  }

  const float* maybe(const char* name, std::optional<Array>& array, Shape shape) {
    return array ? in<float>(name, *array, shape) : nullptr;
  }

  // A large one is new memory at each call, and faulting that in 4 KB at a time would take as long as the work.
  float* picture_out(Array& out, Shape shape) {
    float* data = inout<float>("out", out, shape);
    advise_huge_pages(data, out.nbytes());
    return data;
  }

  Window window(Array& positions, Index rows) {
    std::int32_t* data = inout<std::int32_t>("positions", positions, {kAny});
    require(rows % positions.shape(0) == 0, "every sequence must have the same number of rows");
    return {data, positions.shape(0), rows / positions.shape(0)};
  }

  static Format stored_format(const Array& packed, const FormatName& format) {
    require(!format || packed.dtype().char_() == 'B', "an integer weight must be uint8");
    return format ? integer_format(*format) : format_of(packed);
  }

  // `inputs` is the width of the rows that it is to meet.
  Weight weight(WeightArrays& arrays, Index inputs) {
    auto& [packed, bias, outputs, gated, format] = arrays;
    require(outputs > 0, "a weight needs at least one output");
    const std::string name = "the weight for rows of " + std::to_string(inputs);
    const void* data = hold(name.c_str(), packed, packed_shape(outputs, inputs, gated, format)).data();
    const Index groups = packed.shape(0);
    const float* offsets = maybe("bias", bias, {groups * kGroup});
    return {data, offsets, stored_format(packed, format), groups, packed.nbytes() / groups, inputs, outputs, gated};
  }

  Weight plain_weight(WeightArrays& arrays, Index inputs) {
    const Weight w = weight(arrays, inputs);
    require(!w.gated && !is_integer(w.format), "this weight can be neither gated nor quantised");
    return w;
  }

  Cache cache(CacheArrays& arrays, Index batch) {
    auto& [keys, values, table] = arrays;
    Cache c{};
    c.keys = hold("keys", keys, {kAny, kAny, kAny, kPage}, 2).mutable_data();
    c.pages = keys.shape(0), c.heads = keys.shape(1), c.head_size = keys.shape(2), c.format = cache_format(keys);
    c.values = hold("values", values, {c.pages, c.heads, kPage, c.head_size}, 2).mutable_data();
    require(cache_format(values) == c.format, "keys and values must be of one type");
    for (const int axis : {0, 1}) {
      require(keys.shape(axis) == 1 || keys.strides(axis) == values.strides(axis), "keys and values must lie alike");
    }
    c.page_stride = keys.strides(0) / keys.itemsize(), c.head_stride = keys.strides(1) / keys.itemsize();
    require(c.head_size % 2 == 0, "the head size must be even");
    c.table = in<std::int32_t>("table", table, {batch, kAny});
    c.row_pages = table.shape(1);
    return c;
  }

  static Index query_heads(const Array& qkv, const Cache& c) {
    const Index heads = qkv.shape(1) / c.head_size - 2 * c.heads;
    require(qkv.shape(1) % c.head_size == 0 && heads > 0 && heads % c.heads == 0, "qkv does not fit the cache's heads");
    return heads;
  }

  const Kernels* kernels_ = nullptr;
  const int threads_;  // Only guides how work is cut up; any number may run it.
  std::vector<Step> steps_;
  std::vector<Array> held_;
  Codes codes_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("processors", processors);
  module.def("packed_shape", packed_shape);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : supported()) names.push_back(set.first);
    return names;
  });
  py::class_<Program>(module, "Program")
      .def(py::init<const std::string&, int>())
      .def("run", &Program::run, py::call_guard<py::gil_scoped_release>())
      .def("slerp", &Program::slerp)
      .def("ddim_step", &Program::ddim_step)
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("pack", &Program::pack)
      .def("linear", &Program::linear)
      .def("rope_cache", &Program::rope_cache)
      .def("attention", &Program::attention)
      .def("sample", &Program::sample)
      .def("accept", &Program::accept)
      .def("nearest_code", &Program::nearest_code)
      .def("add_bias", &Program::add_bias)
      .def("convolve", &Program::convolve)
      .def("group_norm", &Program::group_norm);
}
