// Every op of the library. core/op.h shows how to call one.
#pragma once

#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/thread_pool.h"

#define MOED_INCLUDE_OPS
#include "moed/kernels/op_list.h"
