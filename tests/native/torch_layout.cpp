// Compiles only if the plumbing's idea of PyTorch's types fits the headers of the running torch.
// Needs -fno-access-control.
#include <ATen/functorch/BatchedTensorImpl.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include "../../batchrules/native/cpp/plumbing/torch.h"

namespace ours = batchrules;

#define SAME_PLACE(Ours, field, Theirs, member)                     \
  static_assert(offsetof(Ours, field) == offsetof(Theirs, member)); \
  static_assert(sizeof(Ours::field) == sizeof(Theirs::member))
#define SAME_TAG(name) static_assert(ours::Value::k##name == uint32_t(c10::IValue::Tag::name))

static_assert(sizeof(ours::Value) == sizeof(c10::IValue));
static_assert(offsetof(c10::IValue, payload) == 0);
SAME_PLACE(ours::Value, tag, c10::IValue, tag);
SAME_TAG(None);
SAME_TAG(Tensor);
SAME_TAG(Double);
SAME_TAG(Int);
SAME_TAG(Bool);

static_assert(sizeof(ours::Impl) == sizeof(at::Tensor));
static_assert(sizeof(ours::KeySet) == sizeof(c10::DispatchKeySet));
static_assert(std::is_trivially_copyable_v<c10::DispatchKeySet>);

static_assert(sizeof(ours::Counted) == sizeof(c10::OperatorKernel));
SAME_PLACE(ours::Counted, counts, c10::intrusive_ptr_target, combined_refcount_);
static_assert(c10::detail::kReferenceCountOne == 1);
static_assert(c10::detail::kWeakReferenceCountOne == uint64_t{1} << 32);
static_assert(offsetof(ours::List, items) == offsetof(c10::detail::ListImpl, list));

SAME_PLACE(ours::Kernel, functor, c10::BoxedKernel, functor_);
SAME_PLACE(ours::Kernel, function, c10::BoxedKernel, boxed_kernel_func_);
static_assert(std::is_same_v<
              c10::BoxedKernel::InternalBoxedKernelFunction,
              void(c10::OperatorKernel*, const c10::OperatorHandle&, c10::DispatchKeySet,
                   std::vector<c10::IValue>*)>);
static_assert(offsetof(c10::KernelFunction, boxed_kernel_func_) == 0);
static_assert(offsetof(c10::SafeKernelFunction, kernel_) == 0);

static_assert(sizeof(ours::Registration) >= sizeof(torch::CppFunction));
static_assert(offsetof(ours::Registration, kernel) == offsetof(torch::CppFunction, func_));
static_assert(int(torch::_RegisterOrVerify::REGISTER) == 0);

SAME_PLACE(ours::ThreadKeys, included, c10::impl::PODLocalDispatchKeySet, included_);
SAME_PLACE(ours::ThreadKeys, excluded, c10::impl::PODLocalDispatchKeySet, excluded_);

using Wrapper = at::functorch::BatchedTensorImpl;
static_assert(offsetof(ours::Wrapped, level) ==
              offsetof(Wrapper, level_) - offsetof(Wrapper, value_));
static_assert(offsetof(ours::Wrapped, dim) == offsetof(Wrapper, bdim_) - offsetof(Wrapper, value_));
static_assert(sizeof(ours::Owned) == sizeof(at::Tensor));
static_assert(std::is_same_v<decltype(at::functorch::addBatchDim),
                             at::Tensor(at::Tensor, int64_t, int64_t)>);
