// The extension module rjm_fast._host: the two loops over a call's arguments that cost most in
// Python. It reads tensors through their public attributes, so it needs no torch header.
#include <Python.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

namespace {

// Raise it when the meaning of a function changes.
constexpr int kVersion = 1;

struct PythonError {};
struct NoStructure {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Object = std::unique_ptr<PyObject, Release>;

Object owned(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return Object(object);
}

// Tensor's own properties and methods, which are looked up once.
struct {
  PyObject *data_ptr, *device, *dtype, *is_contiguous, *is_neg, *is_nested, *itemsize, *nbytes,
      *requires_grad, *shape, *storage_offset, *stride, *untyped_storage;
} members;
PyObject* storage_nbytes;
PyTypeObject *tensor_type, *parameter_type;

Object get(PyObject* tensor, PyObject* property) {
  return owned(Py_TYPE(property)->tp_descr_get(property, tensor, nullptr));
}

Object call(PyObject* object, PyObject* method) {
  return owned(PyObject_Vectorcall(method, &object, 1, nullptr));
}

int64_t integer(PyObject* object) {
  const int64_t value = PyLong_AsLongLong(object);
  if (value == -1 && PyErr_Occurred()) throw PythonError{};
  return value;
}

int64_t integer(const Object& object) { return integer(object.get()); }

bool is_true(const Object& object) { return object.get() == Py_True; }

Py_ssize_t length(const Object& tuple) {
  const Py_ssize_t size = PyTuple_Size(tuple.get());
  if (size < 0) throw PythonError{};
  return size;
}

int64_t item(const Object& tuple, Py_ssize_t at) {
  return integer(PyTuple_GET_ITEM(tuple.get(), at));
}

bool is_plain_tensor(PyObject* object) {
  return Py_TYPE(object) == tensor_type || Py_TYPE(object) == parameter_type;
}

// Whether a plain tensor's values lie at its address, as is_readable in _core/memory.py has it.
bool is_readable(PyObject* tensor, bool contiguous) {
  if (is_true(get(tensor, members.is_nested)) || is_true(call(tensor, members.is_neg)))
    return false;
  int64_t needed = integer(get(tensor, members.nbytes));
  const int64_t held = integer(call(call(tensor, members.untyped_storage).get(), storage_nbytes));
  if (needed == 0) return true;
  const int64_t offset = integer(call(tensor, members.storage_offset));
  if (offset != 0 || !contiguous) {
    const Object shape = get(tensor, members.shape), strides = call(tensor, members.stride);
    int64_t last = offset;
    for (Py_ssize_t at = 0; at < length(shape); ++at) {
      last += (item(shape, at) - 1) * item(strides, at);
    }
    needed = (last + 1) * integer(get(tensor, members.itemsize));
  }
  return needed <= held && PyObject_IsTrue(call(tensor, members.data_ptr).get()) == 1;
}

class Structure {
 public:
  void add(PyObject* value) {
    if (value == Py_None || value == Py_True || value == Py_False) {
      put(value == Py_None ? 'n' : value == Py_True ? 't' : 'f');
    } else if (PyFloat_CheckExact(value)) {
      add_real(PyFloat_AS_DOUBLE(value));
    } else if (PyLong_CheckExact(value)) {
      put('i', integer(value));
    } else if (PyUnicode_CheckExact(value)) {
      add_text(value);
    } else if (PyTuple_Check(value)) {
      put('(');
      for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(value); ++at) add(PyTuple_GET_ITEM(value, at));
      put(')');
    } else if (PyDict_CheckExact(value)) {
      put('{');
      PyObject *name, *each;
      for (Py_ssize_t at = 0; PyDict_Next(value, &at, &name, &each);) {
        add(name);
        add(each);
      }
      put('}');
    } else if (is_plain_tensor(value)) {
      add_tensor(value);
    } else {
      throw NoStructure{};
    }
  }

  PyObject* key() const {
    const Object bytes = owned(PyBytes_FromStringAndSize(bytes_, used_));
    return PyTuple_Pack(2, bytes.get(), device_ ? device_.get() : Py_None);
  }

 private:
  void append(const void* bytes, size_t count) {
    if (count > sizeof bytes_ - used_) throw NoStructure{};
    std::memcpy(bytes_ + used_, bytes, count);
    used_ += count;
  }

  void put(char tag) { append(&tag, 1); }

  template <class Value>
  void put(char tag, Value value) {
    put(tag);
    append(&value, sizeof value);
  }

  void add_real(double value) {
    const bool is_ordinary = value >= 1e-16 && value <= 1e16 && value != 1;
    is_ordinary ? put(value < 1 ? '<' : '>') : put('r', value);
  }

  void add_text(PyObject* text) {
    Py_ssize_t size;
    const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
    if (bytes == nullptr) throw PythonError{};
    put('s', size);
    append(bytes, size);
  }

  // Equal sizes get the same number, as the symbols of torch.compile's dynamic shapes do.
  void add_size(int64_t size) {
    if (size <= 1 || size >= (1 << 30)) return put('=', size);
    const int symbol = static_cast<int>(std::find(sizes_, sizes_ + symbols_, size) - sizes_);
    if (symbol == kMostSymbols) throw NoStructure{};
    if (symbol == symbols_) sizes_[symbols_++] = size;
    put('#', static_cast<char>(symbol));
  }

  void add_tensor(PyObject* tensor) {
    const bool contiguous = is_true(call(tensor, members.is_contiguous));
    if (!is_readable(tensor, contiguous)) throw NoStructure{};
    Object device = get(tensor, members.device);
    if (!device_) {
      device_ = std::move(device);
    } else if (PyObject_RichCompareBool(device_.get(), device.get(), Py_EQ) != 1) {
      throw NoStructure{};
    }
    put(contiguous ? 'C' : 'T', get(tensor, members.dtype).get());  // each dtype is one object
    put(is_true(get(tensor, members.requires_grad)) ? 'G' : 'N');
    const Object shape = get(tensor, members.shape);
    for (Py_ssize_t at = 0; at < length(shape); ++at) add_size(item(shape, at));
  }

  static constexpr int kMostSymbols = 32;
  char bytes_[1024];
  size_t used_ = 0;
  int64_t sizes_[kMostSymbols];
  int symbols_ = 0;
  Object device_;
};

// What torch refuses to say of a tensor, such as a sparse one's storage, is left for Python's
// checks to explain.
PyObject* unless_refused(PyObject* answer) {
  if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return nullptr;
  PyErr_Clear();
  return Py_NewRef(answer);
}

PyObject* structure(PyObject*, PyObject* const* values, Py_ssize_t count) {
  try {
    Structure found;
    for (Py_ssize_t at = 0; at < count; ++at) found.add(values[at]);
    return found.key();
  } catch (...) {
    return unless_refused(Py_None);
  }
}

PyObject* are_readable(PyObject*, PyObject* const* tensors, Py_ssize_t count) {
  try {
    return PyBool_FromLong(std::all_of(tensors, tensors + count, [](PyObject* tensor) {
      return tensor == Py_None ||
             (is_plain_tensor(tensor) &&
              is_readable(tensor, is_true(call(tensor, members.is_contiguous))));
    }));
  } catch (...) {
    return unless_refused(Py_False);
  }
}

union Word {
  int64_t integer;
  double real;
  void* address;
};

// Returns how many words it has written.
int pack_field(char code, PyObject* value, Word* words) {
  const bool is_tensor = value != Py_None && PyObject_TypeCheck(value, tensor_type);
  if (code == 's' || code == 't') {
    std::fill_n(words, 3, Word{code == 's'});
    if (!is_tensor) return 3;
    const Object numbers = code == 's' ? get(value, members.shape) : call(value, members.stride);
    for (Py_ssize_t at = 0; at < std::min<Py_ssize_t>(length(numbers), 3); ++at) {
      words[at].integer = item(numbers, at);
    }
    return 3;
  }
  words->integer = 0;
  if (code == 'a') {
    if (is_tensor) words->address = PyLong_AsVoidPtr(call(value, members.data_ptr).get());
  } else if (code == 'r') {
    if (is_tensor) words->integer = length(get(value, members.shape)) > 0;
  } else if (code == 'q') {
    words->integer = integer(value);
  } else if (value != Py_None && !is_tensor) {
    words->real = PyFloat_AsDouble(value);
  }
  return 1;
}

PyObject* pack(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  constexpr Py_ssize_t kMostFields = 128;
  const bool fits = count == 2 && PyBytes_Check(arguments[0]) && PyTuple_Check(arguments[1]);
  const Py_ssize_t fields = fits ? PyBytes_GET_SIZE(arguments[0]) : 0;
  if (!fits || fields != PyTuple_GET_SIZE(arguments[1]) || fields > kMostFields) {
    return PyErr_Format(PyExc_TypeError, "pack takes a format, and a tuple with a field a letter");
  }
  Word words[3 * kMostFields];
  Py_ssize_t used = 0;
  try {
    for (Py_ssize_t at = 0; at < fields; ++at) {
      const char code = PyBytes_AS_STRING(arguments[0])[at];
      used += pack_field(code, PyTuple_GET_ITEM(arguments[1], at), words + used);
    }
  } catch (const PythonError&) {
    return nullptr;
  }
  if (PyErr_Occurred()) return nullptr;
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words), used * sizeof(Word));
}

PyMethodDef fast_call(const char* name,
                      PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function)),
          METH_FASTCALL, nullptr};
}

// rjm_fast/_backends/host.py describes them.
PyMethodDef functions[] = {fast_call("structure", structure),
                           fast_call("are_readable", are_readable),
                           fast_call("pack", pack),
                           {}};
PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_host", nullptr, -1, functions, nullptr, nullptr, nullptr, nullptr};

PyTypeObject* type_in(const char* module, const char* name) {
  PyObject* type = PyObject_GetAttrString(owned(PyImport_ImportModule(module)).get(), name);
  return reinterpret_cast<PyTypeObject*>(owned(type).release());
}

PyObject* member_of(PyTypeObject* type, const char* name) {
  return owned(PyObject_GetAttrString(reinterpret_cast<PyObject*>(type), name)).release();
}

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__host() {
  try {
    tensor_type = type_in("torch", "Tensor");
    parameter_type = type_in("torch.nn", "Parameter");
    const auto own = [](const char* name) { return member_of(tensor_type, name); };
    members = {own("data_ptr"),       own("device"),    own("dtype"),          own("is_contiguous"),
               own("is_neg"),         own("is_nested"), own("itemsize"),       own("nbytes"),
               own("requires_grad"),  own("shape"),     own("storage_offset"), own("stride"),
               own("untyped_storage")};
    storage_nbytes = member_of(type_in("torch", "UntypedStorage"), "nbytes");
    Object module = owned(PyModule_Create(&definition));
    return PyModule_AddIntConstant(module.get(), "version", kVersion) ? nullptr : module.release();
  } catch (const PythonError&) {
    return nullptr;
  }
}
