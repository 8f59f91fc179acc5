// Asks the CPU which instruction sets it has.
#include "isa.h"

#if BUILDS_X86
#include <cpuid.h>
#elif BUILDS_NEON && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

int find_isas(const Isa *found[MOST_ISAS]) {
    int count = 0;
    found[count++] = &isa_plain;
#if BUILDS_X86
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return count;
    found[count++] = &isa_avx2;
#if BUILDS_AVXVNNI
    unsigned eax, ebx, ecx, edx;  // older compilers have no name for this feature
    if (__get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI)) found[count++] = &isa_avxvnni;
#endif
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        found[count++] = &isa_avx512vnni;
#elif BUILDS_NEON && defined(__ARM_FEATURE_DOTPROD)
    found[count++] = &isa_neon;
#elif BUILDS_NEON
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found[count++] = &isa_neon;
#endif
    return count;
}
