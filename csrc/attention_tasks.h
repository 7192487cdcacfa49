// Shares attention's tasks among the threads.
#pragma once

#include <span>

#include "machine.h"

namespace tercel {

void run_attention(Machine&, const AttentionJob&, std::span<const AttentionTask>);

}  // namespace tercel
