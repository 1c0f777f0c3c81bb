// Included once inside each instruction set's namespace, after its vector type and conversions.
// clang-format off
#include "vector.h"
#include "tile.h"
#include "quantise.h"
#include "integer_tile.h"
#include "panel.h"
#include "accept.h"
#include "add_bias.h"
#include "attention.h"
#include "convolve.h"
#include "ddim_step.h"
#include "embed.h"
#include "group_norm.h"
#include "linear.h"
#include "nearest_code.h"
#include "pack.h"
#include "rms_norm.h"
#include "rope_cache.h"
#include "sample.h"
#include "slerp.h"
// clang-format on

const Kernels kernels{slerp,     ddim_step, embed,  rms_norm,     pack,     linear,   rope_cache,
                      attention, sample,    accept, nearest_code, add_bias, convolve, group_norm};
