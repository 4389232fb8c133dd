// product = weights · operand, for the rows of a long prompt. Limited by the tensor cores. The host defines ROWS and
// EACH_TYPE as for matmul.cu, whose records this reads. ROWS is 128, or a multiple of 32 that holds a whole small pass.
//
// A tile is ROWS rows of the operand by two *bands* of weights. A band is four strips of one type, and each of 8 warps
// expands one strip to f16 in registers. There is no split-K: every sum runs through its chunks in order, so its bits
// depend on neither the number of rows nor the row's place among them. gemm/schedule.cuh shares out the tiles.
//
// With a `hidden` operand, a tile has the same 128 columns of gate and of up, and the epilogue writes hidden = silu(gate) ⊙ up
// in place of the product. They are interleaved (common/swiglu.cuh), or else one band each.
//
// If the host defines INT8 as one, the records and the operand are the slabs that int8.cu has made.
#include "gemm/epilogue.cuh"
#include "int8/slab.cuh"
#include "int8/turns.cuh"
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
                            const Operand& hidden, bool is_interleaved, const Pass* pass) {
  Parked<1> rows = pass->rows;
  for (Parked<0> index = 0;; index = index + 1) {
    // The piece is worked out again after its main loop, which takes every register.
    auto find_piece = [&] { return piece_of_block(gemm, operand.chunks, rows, hidden.data, index); };
    Piece piece = find_piece();
    if (piece.bands == 0) return;
    prefetch_line(gemm.row_scales + piece.own_strip(gemm).first_scale);
    TileSums tile = {};
    if (piece.first_chunk > 0) take_over(tile, gemm.relay);
    u8* spare = pipeline.multiply(tile, gemm, operand, piece, piece.end_chunk == operand.chunks && hidden.data);
    piece = find_piece();
    if (piece.end_chunk < operand.chunks) {
      hand_on(tile, gemm.relay);
      continue;
    }
    float scale = gemm.row_scales[piece.own_strip(gemm).first_scale + lane_index()];
    pipeline.finish(tile);
    apply_row_scales(tile.sums, scale);
    if (hidden.data && is_interleaved) {
      // Some warps may still be reading that memory.
      sync_first_threads(TILE_THREADS);
      auto has = [&](int row, int near) { return piece.has(row, near); };
      store_interleaved(tile.sums, *(Peaks<TILE_GROUPS>*)spare, hidden, piece.first_band / 2, piece.first_row, has);
      pipeline.return_spare();
    } else if (hidden.data) {
      store_swiglu(tile.sums, (float4*)spare, product.bias, hidden, piece);
      pipeline.return_spare();
    } else if (piece.has_work()) {
      store_product(tile.sums, product, piece.own_strip(gemm), piece);
    }
  }
}

// The next kernel starts only when those before this one have ended, which `round_weights` relies on.
KERNEL(GEMM_THREADS, 1) gemm(Frame pass, Gemm gemm, Operand operand, Product product, Operand hidden, int is_interleaved) {
  DYNAMIC_SHARED(memory);
#if MMA_KIND == MMA_WARPGROUP
  __shared__ Ring<TILE_WARPS> ring;
  ring.init(gemm.stages);
  Pipeline pipeline{ring, memory};
  pass.wait_for_inputs();
  let_next_kernel_start();
  if (uniform_warp() < TILE_WARPS) {
    take_registers<CONSUMER_REGISTERS>();
    if (INT8) Turns::begin();
    multiply_pieces(pipeline, gemm, operand, product, hidden, is_interleaved, pass);
    if (INT8) Turns::end();
  } else {
    give_up_registers<PRODUCER_REGISTERS>();
    if (uniform_warp() == TILE_WARPS) pipeline.produce(gemm, operand, pass->rows, hidden.data);
  }
#else
  Pipeline pipeline{memory};
  pass.wait_for_inputs();
  let_next_kernel_start();
  multiply_pieces(pipeline, gemm, operand, product, hidden, is_interleaved, pass);
#endif
}
