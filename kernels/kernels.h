// Every op of the library. core/op.h shows how to call one.
#pragma once

#include "moed/kernels/core/limits.h"
#include "moed/kernels/core/thread_pool.h"
#include "moed/kernels/dispatch/dispatch.h"
#include "moed/kernels/experts/experts.h"
#include "moed/kernels/forward/forward.h"
#include "moed/kernels/op_list.h"
#include "moed/kernels/permute/permute.h"
#include "moed/kernels/permute/permute_gradient.h"
#include "moed/kernels/plan/plan.h"
#include "moed/kernels/quantize/quantize.h"
#include "moed/kernels/route/route.h"
#include "moed/kernels/route/route_gradient.h"
#include "moed/kernels/sort_chunks/sort_chunks.h"
#include "moed/kernels/unpermute/unpermute.h"
#include "moed/kernels/unpermute/unpermute_gradient.h"
