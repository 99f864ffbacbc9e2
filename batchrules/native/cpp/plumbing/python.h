// The little of Python's stable binary interface that the plumbing uses. Many machines have a
// compiler and lack Python.h.
#pragma once

#include <sys/types.h>

namespace batchrules {

struct Object {
  ssize_t references;
  Object* type;
};

// A PyMethodDef of the kind METH_FASTCALL. Calling one costs a tenth of a call through ctypes.
struct Method {
  const char* name;
  Object* (*function)(Object* self, Object* const* arguments, ssize_t count);
  int flags = 0x80;
  const char* doc = nullptr;
};

extern "C" {
extern Object _Py_NoneStruct;
Object* Py_NewRef(Object*);
void Py_DecRef(Object*);
Object* PyCFunction_NewEx(const Method*, Object* self, Object* module);
Object* PyLong_FromLong(long);
long PyLong_AsLong(Object*);
Object* PyObject_CallFunctionObjArgs(Object* function, ...);
int PyObject_SetAttr(Object*, Object* name, Object* value);
Object* PyTuple_GetItem(Object*, ssize_t);
Object* PyType_GenericAlloc(Object* type, ssize_t items);
}

inline Object* none() { return Py_NewRef(&_Py_NoneStruct); }

}  // namespace batchrules

// Exports `new_<name>(self)`, which makes a Python function of the body that follows. It trusts
// its caller with the number and the types of the arguments.
#define PYTHON_FUNCTION(name)                                                          \
  static Object* name(Object*, Object* const*, ssize_t);                               \
  EXPORT Object* new_##name(Object* self) {                                            \
    static const Method method{#name, name};                                           \
    return PyCFunction_NewEx(&method, self, nullptr);                                  \
  }                                                                                    \
  Object* name([[maybe_unused]] Object* self, [[maybe_unused]] Object* const* arguments, ssize_t)
