// The primitives of AVX-512 with VNNI. Several paths include this, each inside an unnamed namespace.

constexpr int kLanes = 16;
#include "../kernels/types.h"

#ifdef TUNED_FOR_ZEN5
// Zen 5 reads one stream faster than several, and has the miss slots to prefetch it into L1.
constexpr int kStreams = 1;
constexpr int kStreamAhead = 6144;
constexpr int kStreamLocality = 3;
#else
// On Zen 4, prefetching into L1 ties up its few miss slots, and makes a verifying pass a third slower.
constexpr int kStreams = 4;
constexpr int kStreamAhead = 2048;
constexpr int kStreamLocality = 2;
#endif
constexpr int kSlabBytes = 16384;

// Register tiles, as rows by vectors.
constexpr int kTileVectors = 2;
constexpr int kFloatRows = 12;
constexpr int kIntRows = 7;
constexpr int kValueVectors = 4;
constexpr int kValueRows = 6;

// Integer products.
constexpr bool kNarrowSums = false;
constexpr bool kTotalsInMemory = false;
constexpr bool kUnpacksOnce = false;

// clang-format off: the second builds on the first
#include "instructions/avx512.h"
#include "vnni.h"
// clang-format on
