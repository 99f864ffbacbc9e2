// Running a rule one layer down, as `run_below` in _torch/layers.py does without autocast.
#include <dlfcn.h>

#include <vector>

#include "python.h"
#include "torch.h"

namespace batchrules {
namespace {

struct Lifted {
  Layer layer;
  ThreadKeys keys;
  int64_t depth_below;
};

struct Thread {
  ThreadKeys& keys = *static_cast<ThreadKeys*>(dlsym(torch.library, kThreadKeys));
  std::vector<Lifted> lifted;
};

thread_local Thread thread;

}  // namespace

// What `put_back` will know the next `lift` by, or 0 under autocast, which is left to Python.
PYTHON_FUNCTION(next_ticket) {
  return PyLong_FromLong(torch.are_excluded(torch.autocast) ? thread.lifted.size() + 1 : 0);
}

// Takes the innermost transform, a vmap, off the stack, and undoes what it did to the keys.
PYTHON_FUNCTION(lift) {
  Thread& here = thread;
  const ThreadKeys before = here.keys;
  here.keys.included &= ~torch.set_by_vmap;
  here.keys.excluded &= ~torch.suspended_by_vmap;
  if (!torch.in_inference_mode()) here.keys.excluded &= ~torch.autograd;
  here.lifted.push_back({torch.pop_layer(), before, depth()});
  return none();
}

// Does nothing if Ctrl-C came before the ticket's `lift`.
PYTHON_FUNCTION(put_back) {
  Thread& here = thread;
  if (here.lifted.size() < size_t(PyLong_AsLong(arguments[0]))) return none();
  Lifted& last = here.lifted.back();
  while (depth() > last.depth_below) torch.drop_layer();  // The rule had no time to.
  torch.push_layer(&last.layer);
  here.keys = last.keys;
  here.lifted.pop_back();
  return none();
}

}  // namespace batchrules
