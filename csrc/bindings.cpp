// The Python entry points. Each checks type, shape and layout before it keeps a pointer.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <tuple>

#include "arguments.h"

namespace py = pybind11;
using namespace cov;

namespace {

using Array = py::array;
using WeightArrays = std::tuple<Array, std::optional<Array>, Index, bool>;  // Groups, bias, outputs, gated.
using CacheArrays = std::tuple<Array, Array, Array>;                        // Keys, values, page table.
constexpr Index kAny = -1;

// The instruction sets that this processor runs, fastest first.
std::vector<std::pair<std::string, const Kernels*>> supported() {
  std::vector<std::pair<std::string, const Kernels*>> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f")) sets.emplace_back("avx512", &avx512::kernels);
    sets.emplace_back("avx2", &avx2::kernels);
  }
#endif
  sets.emplace_back("portable", &portable::kernels);
  return sets;
}

void require(bool holds, const std::string& message) {
  if (!holds) throw std::invalid_argument(message);
}

// NumPy has no bfloat16, so it arrives as uint16.
Format format_of(const Array& array) {
  const char code = array.dtype().char_();
  require(code == 'f' || code == 'e' || code == 'H', "weights and caches must be float32, float16 or bfloat16");
  return code == 'f' ? Format::f32 : code == 'e' ? Format::f16 : Format::bf16;
}

class Program {
 public:
  explicit Program(const std::string& instruction_set) {
    for (const auto& [name, kernels] : supported()) {
      if (name == instruction_set) kernels_ = kernels;
    }
    require(kernels_, "this processor cannot run the instruction set '" + instruction_set + "'");
  }

  void run(Index times, int threads) const { run_steps(steps_, times, threads); }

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
                             noise ? in<float>("noise", *noise, {size}) : nullptr, of_clean, of_sample, of_noise}));
  }

  void embed(Array tokens, Array positions, WeightArrays table, Array out) {
    Embed a{};
    a.table = weight(table);
    require(!a.table.gated, "an embedding table cannot be gated");
    a.out = inout<float>("out", out, {kAny, a.table.inputs});
    a.window = window(positions, out.shape(0));
    a.tokens = in<std::int32_t>("tokens", tokens, {a.window.batch, kAny});
    a.capacity = tokens.shape(1);
    steps_.push_back(kernels_->embed(a));
  }

  void rms_norm(std::optional<Array> update, Array residual, Array scale, float eps, Array out) {
    float* x = inout<float>("residual", residual, {kAny, kAny});
    const Index rows = residual.shape(0), size = residual.shape(1);
    steps_.push_back(kernels_->rms_norm({update ? in<float>("update", *update, {rows, size}) : nullptr, x,
                                         in<float>("scale", scale, {size}), eps, inout<float>("out", out, {rows, size}),
                                         rows, size}));
  }

  void linear(Array x, WeightArrays arrays, Array out) {
    const Weight w = weight(arrays);
    const float* input = in<float>("x", x, {kAny, w.inputs});
    steps_.push_back(kernels_->linear({input, w, inout<float>("out", out, {x.shape(0), w.outputs}), x.shape(0)}));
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
    const Weight w = weight(codebook);
    require(!w.gated, "a codebook cannot be gated");
    const float* input = in<float>("vectors", vectors, {kAny, w.inputs});
    const Index rows = vectors.shape(0);
    steps_.push_back(kernels_->nearest_code({input, w, inout<std::int32_t>("out", out, {rows}), rows}));
  }

 private:
  using Shape = std::initializer_list<Index>;

  // Checks the layout, and keeps the array alive as long as the program.
  Array& hold(const char* name, Array& array, Shape shape) {
    bool fits = array.ndim() == Index(shape.size());
    for (Index axis = 0; fits && axis < array.ndim(); ++axis) {
      const Index wanted = shape.begin()[axis];
      fits = wanted == kAny ? array.shape(axis) > 0 : array.shape(axis) == wanted;
    }
    if (!fits) {
      throw std::invalid_argument(py::str("{} has shape {}, not {} (-1 is any size above 0)")
                                      .format(name, array.attr("shape"), std::vector<Index>(shape)));
    }
    if (!(array.flags() & Array::c_style)) throw std::invalid_argument(std::string(name) + " must be contiguous");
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

  Window window(Array& positions, Index rows) {
    std::int32_t* data = inout<std::int32_t>("positions", positions, {kAny});
    require(rows % positions.shape(0) == 0, "every sequence must have the same number of rows");
    return {data, positions.shape(0), rows / positions.shape(0)};
  }

  Weight weight(WeightArrays& arrays) {
    auto& [packed, bias, outputs, gated] = arrays;
    require(outputs > 0, "a weight needs at least one output");
    const Index groups = ceil_div(outputs, gated ? kGroup / 2 : kGroup);
    const void* data = hold("weight", packed, {groups, kAny, kGroup}).data();
    const float* offsets = bias ? in<float>("bias", *bias, {groups * kGroup}) : nullptr;
    return {data, offsets, format_of(packed), groups, packed.shape(1), outputs, gated};
  }

  Cache cache(CacheArrays& arrays, Index batch) {
    auto& [keys, values, table] = arrays;
    Cache c{};
    c.keys = hold("keys", keys, {kAny, kAny, kAny, kPage}).mutable_data();
    c.pages = keys.shape(0), c.heads = keys.shape(1), c.head_size = keys.shape(2), c.format = format_of(keys);
    c.values = hold("values", values, {c.pages, c.heads, kPage, c.head_size}).mutable_data();
    require(c.format != Format::bf16 && format_of(values) == c.format, "the cache must be all float32 or all float16");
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
  std::vector<Step> steps_;
  std::vector<Array> held_;
};

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.attr("GROUP") = kGroup;
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const auto& set : supported()) names.push_back(set.first);
    return names;
  });
  py::class_<Program>(module, "Program")
      .def(py::init<const std::string&>())
      .def("run", &Program::run, py::call_guard<py::gil_scoped_release>())
      .def("slerp", &Program::slerp)
      .def("ddim_step", &Program::ddim_step)
      .def("embed", &Program::embed)
      .def("rms_norm", &Program::rms_norm)
      .def("linear", &Program::linear)
      .def("rope_cache", &Program::rope_cache)
      .def("attention", &Program::attention)
      .def("sample", &Program::sample)
      .def("accept", &Program::accept)
      .def("nearest_code", &Program::nearest_code);
}
