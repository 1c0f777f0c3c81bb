// What each operator reads and writes. The Python module of the same name in cov_kernels defines its meaning.
#pragma once

// The operators include nothing themselves: library code must be compiled before an instruction set is switched on.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <numeric>
#include <stdexcept>
#include <type_traits>

#include "program.h"

namespace cov {

constexpr Index kGroup = 64;     // Outputs whose weights lie side by side; weights are padded to whole groups.
constexpr Index kPage = kGroup;  // Positions in a page of the cache.
constexpr Index kLine = 16;      // Floats in a cache line. Added to a stride, it keeps rows out of each other's sets.
constexpr Index kLineBytes = kLine * sizeof(float);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

enum class Format { f32, f16, bf16, fp8, int8, int4 };
struct Half {
  std::uint16_t bits;
};
struct Brain {
  std::uint16_t bits;
};
// An E4M3 float. Sign-extended, shifted left by 7 and masked, it is the float16 of its value over kByteFactor, and that
// is what loading it gives. The code for NaN loads as a number.
struct Byte {
  std::int8_t bits;
};
constexpr short kByteMask = ~0x4000;
constexpr float kByteFactor = 256;

constexpr bool is_integer(Format format) { return format == Format::int8 || format == Format::int4; }

constexpr int kBlock = 32;  // Inputs that share a scale.

// A group's integer weights for one block of inputs. A weight is (code - 2 ^ (Bits - 1)) * scale.
// A word holds one output's next 32 / Bits codes: the first half of them in its even fields, the rest in its odd ones.
template <int Bits>
struct WeightBlock {
  Brain scales[kGroup];
  std::uint32_t words[Bits][kGroup];
};

// One row's activations for the same inputs, as signed codes twice as wide as the weights'.
template <int Bits>
struct InputBlock {
  std::int32_t words[2 * Bits];
  std::int32_t start;  // Where a running sum starts, so that the weights' offset cancels.
  float scale;
};

// [groups, inputs, kGroup] floats, or [groups, blocks] WeightBlocks. In a gated weight, a group is half gate, half up.
struct Weight {
  const void* data;
  const float* bias;  // In the groups' order, or null.
  Format format;
  Index groups, group_bytes, inputs, outputs;
  bool gated;

  template <class T>
  const T* group(Index index) const {
    return reinterpret_cast<const T*>(static_cast<const char*>(data) + index * group_bytes);
  }
};

// Room for rounded activations. Steps run one after another, so all of a program's share it; it may move until then.
class Codes {
 public:
  void reserve(std::size_t bytes) { words_.resize(std::max(words_.size(), bytes / sizeof(std::int32_t))); }

  template <class T>
  T* as() {
    return reinterpret_cast<T*>(words_.data());
  }

 private:
  std::vector<std::int32_t> words_;
};

// Keys are [pages, heads, head_size, kPage] and values [pages, heads, kPage, head_size], with any first two strides.
struct Cache {
  void* keys;
  void* values;
  const std::int32_t* table;  // [batch, row_pages]
  Format format;
  Index pages, heads, head_size, row_pages, page_stride, head_stride;

  // The first element of the page that holds `position` for a sequence and a head.
  Index offset(Index sequence, Index head, Index position) const {
    if (position < 0 || position >= row_pages * kPage) throw std::invalid_argument("a position is outside the cache");
    const Index page = table[sequence * row_pages + position / kPage];
    if (page < 0 || page >= pages) throw std::invalid_argument("the page table points outside the cache");
    return page * page_stride + head * head_stride;
  }
};

// `width` rows for each of `batch` sequences, starting at that sequence's position.
struct Window {
  std::int32_t* positions;
  Index batch, width;

  Index rows() const { return batch * width; }
  Index position(Index row) const { return positions[row / width] + row % width; }
};

struct Slerp {
  const float *start, *end, *fractions;
  float* out;
  Index pairs, count, size;
};

struct DdimStep {
  const float *sample, *prediction;
  float sample_scale, prediction_scale;
  float* out;
  Index size;
  const float* noise;  // Null for DDIM's own update.
  float of_clean, of_sample, of_noise;
};

struct Embed {
  const std::int32_t* tokens;
  Index capacity;
  Window window;
  Weight table;
  float* out;
};

struct RmsNorm {
  const float* update;  // May be null.
  float* residual;
  const float* scale;
  float eps;
  float* out;
  Index rows, size;
};

struct Linear {
  const float* x;
  Weight weight;
  float* out;
  Index rows;
  bool prefill;
  Codes* codes;
};

struct Pack {
  std::vector<const void*> rows;  // The row of weights for each place in each group, or null for padding.
  const float* gains;             // May be null.
  Format from, to;
  Index inputs;
  void* out;
};

struct RopeCache {
  float* qkv;
  const float* rotation;
  Index rotations, query_heads;
  Window window;
  Cache cache;
};

struct Attention {
  const float* qkv;
  Index query_heads;
  Window window;
  Cache cache;
  float* out;
  Index threads;  // That are expected to run it.
};

struct Sample {
  const float* logits;
  Index vocabulary, codes;
  Window window;
  const std::int64_t* seeds;
  const float* settings;
  std::int32_t* out;
};

struct Accept {
  const std::int32_t* drawn;
  std::int32_t* tokens;
  Index capacity;
  Window window;
  const std::int32_t* ends;
  Index frame;
};

struct NearestCode {
  const float* vectors;
  Weight codebook;
  std::int32_t* out;
  Index rows;
};

struct AddBias {
  float* x;
  const float *skip, *bias;  // The first may be null.
  Index rows, channels;
};

struct Convolve {
  const float* x;
  Weight weight;      // Float32, with a channel's nine taps as neighbouring inputs.
  const float* bias;  // May be null.
  float* out;
  Index batch, height, width, channels;  // The height and width are the output's.
  int enlarge;                           // 1 if they are twice the input's, else 0.
  Index threads;
};

struct GroupNorm {
  const float *x, *shift, *weight, *bias;  // `shift` may be null.
  float* out;
  Index batch, pixels, channels, groups;
  double eps;
  bool silu;
};

// The operators, built for one instruction set.
struct Kernels {
  Step (*slerp)(const Slerp&);
  Step (*ddim_step)(const DdimStep&);
  Step (*embed)(const Embed&);
  Step (*rms_norm)(const RmsNorm&);
  Step (*pack)(const Pack&);
  std::vector<Step> (*linear)(const Linear&);
  Step (*rope_cache)(const RopeCache&);
  Step (*attention)(const Attention&);
  Step (*sample)(const Sample&);
  Step (*accept)(const Accept&);
  Step (*nearest_code)(const NearestCode&);
  Step (*add_bias)(const AddBias&);
  Step (*convolve)(const Convolve&);
  std::vector<Step> (*group_norm)(const GroupNorm&);
};

namespace portable {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx_vnni {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}
namespace avx512_vnni {
extern const Kernels kernels;
}

}  // namespace cov
