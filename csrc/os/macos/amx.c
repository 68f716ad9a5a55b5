#include "os/amx.h"

bool hw_os_enable_amx(void) {
    return false;
}
