// Built with 64 lanes on RDNA too, where masks then take pairs of registers.
#include "control.cl"
#include "lanes.cl"
