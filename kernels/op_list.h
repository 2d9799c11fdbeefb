// The one list of ops: their headers, and macros that call X once for each op. Only kernels.h asks
// for the headers, so that the client can use the macros alone. There is no `#pragma once`, because
// kernels.h may be included after the client's header.

#ifdef MOED_INCLUDE_OPS
#include "moed/kernels/dispatch/dispatch.h"
#include "moed/kernels/experts/experts.h"
#include "moed/kernels/forward/forward.h"
#include "moed/kernels/permute/permute.h"
#include "moed/kernels/permute/permute_gradient.h"
#include "moed/kernels/plan/plan.h"
#include "moed/kernels/quantize/quantize.h"
#include "moed/kernels/route/route.h"
#include "moed/kernels/route/route_gradient.h"
#include "moed/kernels/sort_chunks/sort_chunks.h"
#include "moed/kernels/unpermute/unpermute.h"
#include "moed/kernels/unpermute/unpermute_gradient.h"
#endif

// X(Op, moectl's command, what it does). Each has the RPC Op, from OpRequest to OpResponse.
#define MOED_FOR_EACH_SERVED_OP(X)                                          \
  X(Forward, "forward", "run tokens through a layer of the server's model") \
  X(Route, "route", "pick each token's experts and weigh them")             \
  X(Plan, "plan", "give each choice a row")                                 \
  X(Permute, "permute", "copy the tokens to their rows")                    \
  X(Unpermute, "unpermute", "sum each token's rows by weight")              \
  X(Quantize, "quantize", "store rows in eight or four bits")               \
  X(Dispatch, "dispatch", "route, plan, permute and optionally quantize")   \
  X(SortChunks, "sort-chunks", "reorder runs of rows")

// X(Op, ...). Those above, and the ones that only the library and Python have.
#define MOED_FOR_EACH_OP(X)  \
  MOED_FOR_EACH_SERVED_OP(X) \
  X(Experts)                 \
  X(RouteGradient)           \
  X(PermuteGradient)         \
  X(UnpermuteGradient)
