#include "os/amx.h"

/* If Windows lists the tiles in XCR0, it enables them for a thread on their first use. */
bool hw_os_enable_amx(void) {
    return true;
}
