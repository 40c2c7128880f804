// Included ahead of the main loops by a program whose GEMVs read more weights than L2 holds.
//
// No weight then lasts until its next use. So L2 is told to drop them first, which keeps activations, masks and
// code there. A smaller program leaves this out, and finds its weights in L2 on the next call.
#pragma once

#define STITCH_EVICT_FIRST
