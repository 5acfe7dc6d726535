package mla

/*
#include <mla/mla.h>

// Go must not hold a device address as a pointer.
static mla_status allocate(mla_context* c, uint64_t bytes, uintptr_t* address) {
  return mla_malloc(c, bytes, (void**)address);
}
static mla_status release(mla_context* c, uintptr_t address) { return mla_free(c, (void*)address); }
static mla_status upload(mla_context* c, uintptr_t to, void* from, uint64_t bytes, void* stream) {
  return mla_copy(c, (void*)to, from, bytes, stream);
}
static mla_status download(mla_context* c, void* to, uintptr_t from, uint64_t bytes, void* stream) {
  return mla_copy(c, to, (void*)from, bytes, stream);
}
*/
import "C"

import (
	"runtime"
	"unsafe"
)

// Address is of device memory, which is never Go's own, even on the CPU back end.
type Address uintptr

// Stream is a cudaStream_t or hipStream_t. nil is the default stream.
type Stream unsafe.Pointer

// Number is what can be copied to and from a device. bf16 and fp16 go as uint16.
type Number interface {
	~uint8 | ~int8 | ~uint16 | ~int16 | ~uint32 | ~int32 | ~uint64 | ~int64 | ~float32
}

// Malloc gives memory that lasts until Free.
func (c *Context) Malloc(bytes uint64) (Address, error) {
	var address C.uintptr_t
	err := c.call(func(*runtime.Pinner) C.mla_status { return C.allocate(c.handle, C.uint64_t(bytes), &address) })
	return Address(address), err
}

// Free ignores 0.
func (c *Context) Free(address Address) error {
	return c.call(func(*runtime.Pinner) C.mla_status { return C.release(c.handle, C.uintptr_t(address)) })
}

func span[T Number](values []T) (unsafe.Pointer, C.uint64_t) {
	return unsafe.Pointer(unsafe.SliceData(values)), C.uint64_t(len(values)) * C.uint64_t(unsafe.Sizeof(values[0]))
}

// Write copies to the device after the stream's calls, and waits.
func Write[T Number](c *Context, to Address, values []T, stream Stream) error {
	from, bytes := span(values)
	return c.call(func(*runtime.Pinner) C.mla_status {
		return C.upload(c.handle, C.uintptr_t(to), from, bytes, unsafe.Pointer(stream))
	})
}

// Read fills values from the device after the stream's calls, and waits.
func Read[T Number](c *Context, values []T, from Address, stream Stream) error {
	to, bytes := span(values)
	return c.call(func(*runtime.Pinner) C.mla_status {
		return C.download(c.handle, to, C.uintptr_t(from), bytes, unsafe.Pointer(stream))
	})
}

// Upload is Malloc and Write.
func Upload[T Number](c *Context, values []T) (Address, error) {
	_, bytes := span(values)
	address, err := c.Malloc(uint64(bytes))
	if err == nil {
		err = Write(c, address, values, nil)
	}
	if err != nil {
		_ = c.Free(address)
		return 0, err
	}
	return address, nil
}

// NewStream gives one that runs independently of the default stream.
func (c *Context) NewStream() (Stream, error) {
	var stream unsafe.Pointer
	err := c.call(func(*runtime.Pinner) C.mla_status { return C.mla_stream_create(c.handle, &stream) })
	return Stream(stream), err
}

// DestroyStream takes one from NewStream.
func (c *Context) DestroyStream(stream Stream) error {
	return c.call(func(*runtime.Pinner) C.mla_status { return C.mla_stream_destroy(c.handle, unsafe.Pointer(stream)) })
}

// Synchronize waits for the stream's calls.
func (c *Context) Synchronize(stream Stream) error {
	return c.call(func(*runtime.Pinner) C.mla_status { return C.mla_synchronize(c.handle, unsafe.Pointer(stream)) })
}
