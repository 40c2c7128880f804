// The one header that every stitched program includes.
//
// A header here that has a .cu file of the same name needs that file linked in. Stitch compiles each
// once and keeps the object, so that saving a program rebuilds the program alone: about 3 s, where
// the cuBLASLt and cuDNN code behind the light headers takes 11.
#pragma once

#include "abi.h"
#include "kernel.cuh"
#include "program.cuh"
