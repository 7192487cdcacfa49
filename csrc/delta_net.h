// A gated delta-net layer, and how its work is split into tasks.
#pragma once

#include "matrix.h"
#include "walks.h"

namespace tercel {

struct DeltaNet {
    // `convolution` is [channel][tap].
    DeltaNet(int64_t layer, const StateSpec& spec, std::span<const float> convolution, std::span<const float> a_log,
             std::vector<float> dt_bias, Norm norm);

    int64_t layer;
    StateSpec spec;
    std::vector<float> convolution;  // by key head: its q, its k and each of its v, as [tap][channel]
    std::vector<float> rates;        // exp(a_log)
    std::vector<float> dt_bias;
    Norm norm;
};

Tensor delta_net(Machine&, const Tensor& qkvz, const Tensor& ba, const DeltaNet&, const Walks&);
void replay(Machine&, std::shared_ptr<StateStore>, std::span<const Replay>);

}  // namespace tercel
