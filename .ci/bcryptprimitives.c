/* Wine 8 lacks this library, from which Rust's runtime takes its random numbers. safetensors and
   tokenizers are written in Rust. */
#include <windows.h>
#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T length) {
  return RtlGenRandom(data, (ULONG)length);
}
