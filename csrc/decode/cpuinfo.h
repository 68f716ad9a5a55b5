/* Linux's proc/cpuinfo, whose layout differs on each architecture. */
#ifndef HW_DECODE_CPUINFO_H
#define HW_DECODE_CPUINFO_H

#include "decode/cpu.h"

/* The first CPU's lines are within this many bytes of the file's start. */
#define HW_CPUINFO_HEAD_BYTES 8192

/* Sets the architecture, vendor, name, family, model and features from the first CPU's lines. */
void hw_cpuinfo_identity(hw_text cpuinfo, hw_cpu *cpu);
/* Sets the architecture, vendor, family and model from sys/devices/system/cpu/modalias. */
void hw_modalias_identity(hw_text modalias, hw_cpu *cpu);
void hw_cpuinfo_online(hw_text cpuinfo, hw_idset *online);
/* Fills in the designs, cores and packages that are still unknown in `cpu->places`. */
void hw_cpuinfo_places(hw_text cpuinfo, hw_cpu *cpu);

#endif
