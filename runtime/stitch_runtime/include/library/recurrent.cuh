// One layer of an RNN, LSTM or GRU over a whole sequence, in one or both directions.
#pragma once

#include "matmul.cuh"

namespace stitch {

enum class Cell { tanh, relu, gru, lstm };

// p.step(id, source, Recurrent{cell}, {inputs, weight, bias, first_h, first_c}, {out, last_c, work})
//
// All are contiguous float32, and gates are in PyTorch's order.
//   inputs            [time, batch, directions, gates * hidden]: the input's GEMM, with its bias
//   weight, bias      [directions, gates * hidden, hidden] and [directions, gates * hidden]
//   first_h, first_c  [directions, batch, hidden]. Only an LSTM reads first_c or writes last_c
//   out               [time, batch, directions, hidden]
//   last_c, work      [directions, batch, hidden] and [batch, gates * hidden]
struct Recurrent {
  Cell cell;
};

LibraryCall* library_call(const Recurrent&);

}  // namespace stitch
