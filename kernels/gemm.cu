// product = weights · operand, for the rows of a prompt. Limited by the tensor cores. The host defines ROWS and
// EACH_TYPE as for matmul.cu, whose records this reads. ROWS is 128, or a multiple of 32 that holds a whole short pass.
//
// A tile is ROWS rows of the operand by two *bands* of weights. A band is four strips of one type, and each of 8 warps
// expands one strip to f16 in registers. There is no split-K: every sum runs through its chunks in order, so its bits
// depend on neither the number of rows nor the row's place among them. gemm/schedule.cuh shares out the tiles.
//
// With a `hidden` operand, the bands of a tile are the same 128 columns of gate and of up, and the epilogue writes
// hidden = silu(gate) ⊙ up in place of the product.
//
// If the host defines INT8 as one, the records and the operand are the slabs that int8.cu has made, and only the pass's late
// rows get results. With `only_early`, the kernel in f16 stops after the pass's last early row.
#include "gemm/epilogue.cuh"
#include "int8/slab.cuh"
#include "matmul/turns.cuh"
#if INT8 && MMA_KIND == MMA_WARPGROUP
#include "int8/warpgroups.cuh"
#elif INT8
#include "int8/warps.cuh"
#elif MMA_KIND == MMA_WARPGROUP
#include "gemm/warpgroups.cuh"
#else
#include "gemm/warps.cuh"
#endif

INLINE void multiply_pieces(Pipeline& pipeline, const Gemm& gemm, const Operand& operand, const Product& product,
                            const Operand& hidden, const Pass* pass, RowRange rows) {
  Parked<1> end_row = rows.end;
  ParkedIf<INT8, 2> first_row = rows.first;
  for (Parked<0> index = 0;; index = index + 1) {
    // The piece is worked out again after its main loop, which takes every register.
    auto find_piece = [&] { return piece_of_block(gemm, operand.chunks, {first_row, end_row}, hidden.data, index); };
    Piece piece = find_piece();
    if (piece.bands == 0) return;
    prefetch_line(gemm.row_scales + piece.own_strip(gemm).first_scale);
    TileSums tile = {};
    if (piece.first_chunk > 0) gemm.relay.take(tile);
    u8* spare = pipeline.multiply(tile, gemm, operand, piece, piece.end_chunk == operand.chunks && hidden.data);
    piece = find_piece();
    if (piece.end_chunk < operand.chunks) {
      gemm.relay.hand_on(tile);
      continue;
    }
    float scale = gemm.row_scales[piece.own_strip(gemm).first_scale + lane_index()];
    pipeline.finish(tile);
    apply_row_scales(tile.sums, scale);
    if (hidden.data) {
      store_swiglu(tile.sums, (float4*)spare, product.bias, hidden, piece, OwnRows(pass, piece));
      pipeline.return_spare();
    } else if (piece.has_work()) {
      store_product(tile.sums, product, piece.own_strip(gemm), piece, OwnRows(pass, piece));
    }
  }
}

KERNEL(GEMM_THREADS, 1) gemm(Frame pass, Gemm gemm, Operand operand, Product product, Operand hidden, int only_early) {
  DYNAMIC_SHARED(memory);
  let_next_kernel_start();
  RowRange rows{INT8 ? pass->first_late_row / ROWS * ROWS : 0, only_early ? pass->end_early_row : pass->rows};
#if MMA_KIND == MMA_WARPGROUP
  __shared__ Ring<TILE_WARPS> ring;
  ring.init(gemm.stages);
  Pipeline pipeline{ring, memory};
  pass.wait_for_inputs();
  if (uniform_warp() < TILE_WARPS) {
    take_registers<CONSUMER_REGISTERS>();
    if (INT8) Turns::begin();
    multiply_pieces(pipeline, gemm, operand, product, hidden, pass, rows);
    if (INT8) Turns::end();
  } else {
    give_up_registers<PRODUCER_REGISTERS>();
    if (uniform_warp() == TILE_WARPS) pipeline.produce(gemm, operand, rows, hidden.data);
  }
#else
  Pipeline pipeline{memory};
  pass.wait_for_inputs();
  multiply_pieces(pipeline, gemm, operand, product, hidden, pass, rows);
#endif
}
