// The warp that fills the queue of tiles. Its loads would hold up a loader's copies.
#pragma once

#include "moed/kernels/experts/nibbles/pipeline.cuh"

namespace moed::internal::nibbles {

// A block's first tile has the block's number. Later ones come from the stage's counter if it has
// one, and are otherwise dealt round.
__device__ __forceinline__ UnitTile FindTile(const Call& call, uint32_t groups, uint32_t tile) {
  const uint32_t column_tiles = call.band_tiles.value() / kBandGroups;
  if (tile >= groups * column_tiles) return {};
  const auto [group, column] = PlaceInBands(tile, groups, call.band_tiles);
  const int first = column * call.tile_units;
  return {FindGroup(call.stage, call.group_rows, group), first,
          min(call.tile_units, call.matrix_units - first)};
}

__device__ __forceinline__ void PlanTiles(const Call& call, Ring& ring) {
  const ProjectStage& stage = call.stage;
  const int split = PlanesOf(stage) - 1;
  const int groups = CountGroups(stage, call.group_rows);
  uint32_t number = blockIdx.x;
  uint32_t wanted_parity = 0;
#pragma unroll 1
  for (Cursor cursor;; cursor.Advance(kQueuedTiles)) {
    const UnitTile tile = FindTile(call, groups, number);
    ring.taken[cursor.slot].Await(cursor.parity ^ 1);
#pragma unroll 1
    for (int index = Lane(); index < RoundUp(tile.rows << split, kRowUnit); index += kWarpSize) {
      const int row = tile.first_row + min(index >> split, tile.rows - 1);
      const uint32_t source = stage.matrices.ordered ? row : stage.SourceRow(row);
      ring.sources[cursor.slot][index] = (source << split) + (index & split);
    }
    if (Lane() == 0) ring.tiles[cursor.slot] = tile;
    ring.planned[cursor.slot].Arrive();
    if (tile.rows == 0) break;
    if (stage.tiles_taken == nullptr) {
      number += gridDim.x;
    } else {
      ring.wanted.Await(wanted_parity);
      wanted_parity ^= 1;
      if (Lane() == 0) number = atomicAdd(stage.tiles_taken, 1) + gridDim.x;
      number = FromLane(number, 0);
    }
  }
  if (blockIdx.x == 0) stage.StoreLoneRow(Lane());
}

}  // namespace moed::internal::nibbles
