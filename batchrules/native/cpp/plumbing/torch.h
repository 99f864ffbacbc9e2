// The little of PyTorch's binary interface that the gate uses. Its headers are not there when pip
// builds, and one build serves every tested release. tests/native/torch_layout.cpp holds these
// declarations against the real ones.
#pragma once

#include <cstdint>
#include <memory>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace batchrules {

// The memory of a c10::TensorImpl. An at::Tensor is one pointer to it.
using Impl = const char*;
using KeySet = uint64_t;

// A std::vector.
template <class T>
struct Vector {
  const T *first, *last;
  const T* begin() const { return first; }
  const T* end() const { return last; }
};

// How each c10::intrusive_ptr_target starts.
struct Counted {
  const void* methods;
  uint64_t counts;
};

struct List;

// A c10::IValue.
struct Value {
  enum Tag : uint32_t { kNone = 0, kTensor = 1, kDouble = 3, kInt = 5, kBool = 10 };
  union {
    int64_t integer;
    double real;
    bool flag;
    Impl tensor;
    const List* list;
  };
  Tag tag;
};

struct List : Counted {
  Vector<Value> items;
};

// A c10::BoxedKernel, which is also how a c10::SafeKernelFunction starts.
struct Kernel {
  Counted* functor;
  void (*function)(Counted* functor, const void* op, KeySet keys, Vector<Value>* stack);
};

// A torch::CppFunction. In the fields after the kernel, zeros say that there is nothing.
struct Registration {
  uint64_t no_key;
  Kernel kernel;
  uint64_t nothing[32];
};

// A c10::WarningHandler.
struct Silence {
  virtual ~Silence() = default;
  virtual void process(const void*) {}
};

// A c10::impl::PODLocalDispatchKeySet, whose sets are differences from the defaults.
struct ThreadKeys {
  KeySet included, excluded;
};
constexpr const char* kThreadKeys = "_ZN3c104impl26raw_local_dispatch_key_setE";

// Room for an at::functorch::DynamicLayer.
struct alignas(16) Layer {
  char bytes[256];
};

// What _torch/binary.py found in the running torch, in its order.
struct Torch {
  int64_t keys_at;     // In a tensor.
  int64_t wrapped_at;  // In a transform's wrapper. Its level comes next.
  int64_t layer_size;  // Of a transform on the stack, which starts with its kind.
  KeySet ordinary, batched, tracked, autocast;
  KeySet set_by_vmap, suspended_by_vmap, autograd;
  void* library;  // As dlopen returns it.
  int32_t (*numel)(const Impl*, int64_t*);
  int32_t (*dim)(const Impl*, int64_t*);
  int32_t (*sizes)(const Impl*, const int64_t**);
  int32_t (*dtype)(const Impl*, int32_t*);
  int32_t (*is_contiguous)(const Impl*, bool*);
  bool (*requires_grad)(Impl);
  bool (*are_excluded)(KeySet);
  const Vector<char>& (*layers)();
  std::shared_ptr<void> (*dual_level)(uint64_t);
  void* (*add_kernel)(void* library, const char* op, Registration*, int32_t verifies);
  void* (*warning_handler)();
  void (*set_warning_handler)(void*);
  Layer (*pop_layer)();
  Layer (*drop_layer)();
  void (*push_layer)(Layer*);
  bool (*in_inference_mode)();
};

inline Torch torch;

inline int64_t depth() {
  const Vector<char>& layers = torch.layers();
  return (layers.end() - layers.begin()) / torch.layer_size;
}

}  // namespace batchrules
