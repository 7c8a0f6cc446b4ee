// The compiled kernels, embedded in the library.
#pragma once

namespace gemkiln::cuda {

// Null if the library was built without them.
const void* fatbin();

// By which compiler they were built, or why they were not.
const char* build_description();

}  // namespace gemkiln::cuda
