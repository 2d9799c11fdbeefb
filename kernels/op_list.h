// The one list of ops, as macros that call X once for each. It includes nothing, so the client can
// use it without the kernels. kernels.h includes each op's header.
#pragma once

// X(Op, moectl's command, what it does). Each has the RPC Op, from OpRequest to OpResponse.
#define MOED_FOR_EACH_SERVED_OP(X)                                          \
  X(Forward, "forward", "run tokens through a layer of the server's model") \
  X(Route, "route", "pick each token's experts and weigh them")             \
  X(Plan, "plan", "give each choice a row")                                 \
  X(Permute, "permute", "copy the tokens to their rows")                    \
  X(Unpermute, "unpermute", "sum each token's rows by weight")              \
  X(Quantize, "quantize", "store rows in eight bits")                       \
  X(Dispatch, "dispatch", "route, plan, permute and optionally quantize")   \
  X(SortChunks, "sort-chunks", "reorder runs of rows")

// X(Op, ...). Those above, and the ones that only the library and Python have.
#define MOED_FOR_EACH_OP(X)  \
  MOED_FOR_EACH_SERVED_OP(X) \
  X(Experts)                 \
  X(RouteGradient)           \
  X(PermuteGradient)         \
  X(UnpermuteGradient)
