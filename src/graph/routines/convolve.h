// The attributes of a convolution. convolve.c says what the node means.
#ifndef FW_GRAPH_ROUTINES_CONVOLVE_H
#define FW_GRAPH_ROUTINES_CONVOLVE_H

#include "graph/routines/pack.h"

// Where its `window` has each, for the height and then the width.
enum { FW_WINDOW_STRIDE = 0, FW_WINDOW_PADDING = 2, FW_WINDOW_DILATION = 4, FW_WINDOW_FACTS = 6 };

// Its flags, beside FW_PACKED_WEIGHTS. Its operands and its result, though of f32, may be rounded to this
// type.
enum { FW_CONVOLVE_BF16 = 1, FW_CONVOLVE_F16 = 2 };

enum { FW_CHANNEL_CHUNK = 8 }; // In a half type, the channels are a multiple of this.

enum { FW_MOST_TAPS = 384 }; // The largest KH * KW.

#endif
