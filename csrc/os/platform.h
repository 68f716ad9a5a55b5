/* What this binary was built for. */
#ifndef HW_OS_PLATFORM_H
#define HW_OS_PLATFORM_H

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define HW_X86_64 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define HW_ARM64 1
#endif

#ifdef _MSC_VER
#define HW_THREAD_LOCAL __declspec(thread)
#else
#define HW_THREAD_LOCAL _Thread_local
#endif

typedef enum { HW_LINUX, HW_MACOS, HW_WINDOWS } hw_os_kind;

#if defined(_WIN32)
#define HW_OS HW_WINDOWS
#elif defined(__APPLE__)
#define HW_OS HW_MACOS
#else
#define HW_OS HW_LINUX
#endif

#endif
