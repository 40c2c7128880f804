#include "recurrent.cuh"

#include "detail/cell.cuh"
#include "../detail/session.cuh"
#ifndef STITCH_HOST
#include "detail/resident.cuh"
#endif

namespace stitch {

// Finishes one time step, from the GEMM of the state in `work`.
template <Cell C>
__global__ void cell_kernel(Sequence s, int direction, int64_t iteration) {
  const int64_t i = thread_index(), row = i / s.hidden, unit = i % s.hidden;
  if (row >= s.batch) return;
  const int64_t state = direction * s.batch * s.hidden + i, at = s.position(iteration, row, direction);
  float from_input[gates(C)], from_state[gates(C)];
#pragma unroll
  for (int g = 0; g < gates(C); ++g) {
    from_input[g] = s.inputs[(at * gates(C) + g) * s.hidden + unit];
    from_state[g] = s.work[(row * gates(C) + g) * s.hidden + unit] +
                    s.bias[(direction * gates(C) + g) * s.hidden + unit];
  }
  float h = iteration ? s.out[s.position(iteration - 1, row, direction) * s.hidden + unit] : s.first_h[state];
  float c = C != Cell::lstm ? 0 : iteration ? s.last_c[state] : s.first_c[state];
  update<C>(from_input, from_state, h, c);
  s.out[at * s.hidden + unit] = h;
  if (C == Cell::lstm) s.last_c[state] = c;
}

static View matrix(int64_t rows, int64_t columns, int64_t row_stride, const float* data = nullptr) {
  View view;
  view.rank = 2, view.type = dtype_of<float>(), view.data = const_cast<float*>(data);
  view.sizes[0] = rows, view.sizes[1] = columns, view.strides[0] = row_stride, view.strides[1] = 1;
  view.alignment = columns % 4 ? 4 : 16;
  return view;
}

// For any size and any GPU: a library GEMM and a kernel for each time step.
template <Cell C>
Runner step_by_step(Session& session, const Sequence& sizes) {
  const auto operands = [](const Sequence& s, int direction, int64_t iteration) {
    const int64_t width = gates(C) * s.hidden;
    const View state =
        iteration ? matrix(s.batch, s.hidden, s.directions * s.hidden,
                           s.out + s.position(iteration - 1, 0, direction) * s.hidden)
                  : matrix(s.batch, s.hidden, s.hidden, s.first_h + direction * s.batch * s.hidden);
    return std::vector<View>{state, matrix(width, s.hidden, s.hidden, s.weight + direction * width * s.hidden),
                             {}, {}, matrix(s.batch, width, width, s.work)};
  };
  const std::unique_ptr<LibraryCall> matmul(library_call(Linear(), Activation()));
  const Runner first = matmul->plan(session, operands(sizes, 0, 0).data());
  const Runner later = matmul->plan(session, operands(sizes, 0, 1).data());
  return [=](const Launch& at, const View* views) {
    const Sequence s = Sequence::of(views);
    for (int direction = 0; direction < s.directions; ++direction)
      for (int64_t iteration = 0; iteration < s.time; ++iteration) {
        (iteration ? later : first)(at, operands(s, direction, iteration).data());
        cell_kernel<C><<<blocks_for(s.batch * s.hidden), block_size, 0, at.stream>>>(s, direction, iteration);
      }
  };
}

template <Cell C>
class RecurrentCall : public LibraryCall {
  Runner plan(Session& session, const View* views) const override {
    const Sequence s = Sequence::of(views);
    const int64_t width = gates(C) * s.hidden, states = s.directions * s.batch * s.hidden;
    const int64_t counts[] = {s.time * states * gates(C), s.directions * width * s.hidden, s.directions * width,
                              states, states, s.time * states, states, s.batch * width};
    for (int i = 0; i < 8; ++i) {
      bool fits = views[i].type == dtype_of<float>() && views[i].numel() == counts[i];
      for (int64_t d = views[i].rank - 1, stride = 1; d >= 0; stride *= views[i].sizes[d--])
        fits &= views[i].sizes[d] == 1 || views[i].strides[d] == stride;
      if (!fits) throw Error("tensor " + std::to_string(i + 1) + " is not as recurrent.cuh describes it");
    }
#ifndef STITCH_HOST
    if (Runner runner = resident<C>(s)) return runner;
#endif
    return step_by_step<C>(session, s);
  }

  void tune(Session&, const View*) const override {}
};

LibraryCall* library_call(const Recurrent& op) {
  switch (op.cell) {
    case Cell::tanh: return new RecurrentCall<Cell::tanh>;
    case Cell::relu: return new RecurrentCall<Cell::relu>;
    case Cell::gru: return new RecurrentCall<Cell::gru>;
    default: return new RecurrentCall<Cell::lstm>;
  }
}

}  // namespace stitch
