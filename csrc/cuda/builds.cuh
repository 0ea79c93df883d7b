// The builds of a forward kernel, and the choice of one for a call. Each costs a second or two to compile.
#pragma once

#include <stdexcept>

#include "cuda/forward.h"
#include "cuda/ptx/common.cuh"

namespace packattn::cuda {

// What a build has besides the mask, softcap and sinks. With kAny, each call says whether it has trees and dropout.
enum class Extras { kNone, kBranches, kAny };

// Smaller heads are filled up to these sizes with zeros.
template <class ElementType, int kBuiltHeadSize, int kBuiltValueSize, Extras kExtras>
struct Build {
  using Element = ElementType;
  static constexpr int kHeadSize = kBuiltHeadSize, kValueSize = kBuiltValueSize;
  static_assert(kValueSize <= kHeadSize, "the output leaves through the queries' buffer");

  // Whether the code for each is there.
  static constexpr bool kBranches = kExtras != Extras::kNone, kDropout = kExtras == Extras::kAny;
  static constexpr bool kAlwaysBranches = kExtras == Extras::kBranches;

  // How many warps share a row, each with some of its columns: see split.cuh.
  static constexpr int kSplit = kValueSize > 256 ? 2 : 1;
  static constexpr int kOwnHeadSize = kHeadSize / kSplit, kOwnValueSize = kValueSize / kSplit;
};

// Calls run.template operator()<Build>() for the smallest build that serves the call.
template <class Run>
void dispatch(const Attention& attention, const Launch& launch, Run run) {
  auto try_shape = [&]<class Element, int kHeadSize, int kValueSize>() {
    if (attention.sizes.head_size > kHeadSize || attention.sizes.value_size > kValueSize) return false;
    // Only the commonest head sizes have a build for trees alone.
    constexpr Extras kForTrees = 256 % kHeadSize == 0 ? Extras::kBranches : Extras::kAny;
    if (attention.seed) {
      run.template operator()<Build<Element, kHeadSize, kValueSize, Extras::kAny>>();
    } else if (launch.branches) {
      run.template operator()<Build<Element, kHeadSize, kValueSize, kForTrees>>();
    } else {
      run.template operator()<Build<Element, kHeadSize, kValueSize, Extras::kNone>>();
    }
    return true;
  };
  auto for_element = [&]<class Element>() {
    return try_shape.template operator()<Element, 64, 64>() || try_shape.template operator()<Element, 96, 96>() ||
           try_shape.template operator()<Element, 128, 128>() || try_shape.template operator()<Element, 192, 128>() ||
           try_shape.template operator()<Element, 256, 256>() || try_shape.template operator()<Element, 512, 512>();
  };
  const bool served = attention.dtype == Dtype::kFloat16 ? for_element.template operator()<__half>()
                                                         : for_element.template operator()<__nv_bfloat16>();
  if (!served) throw std::invalid_argument("packattn: the CUDA kernels have no head size over 512");
}

}  // namespace packattn::cuda
