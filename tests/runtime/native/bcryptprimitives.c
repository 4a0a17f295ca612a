/* A part of Windows that wine 8 lacks, for `.ci/native windows`. Modules written in Rust, such as pydantic's, need it. */
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL ProcessPrng(BYTE *data, SIZE_T size) { return RtlGenRandom(data, size); }
