// How a lane finds its part of A and of B.
#pragma once

// Which of a k-tile's blocks and a fragment's rows is a lane's first, in the order of both layouts.
DEVICE u32 cell_of(u32 lane) { return lane_block(lane) * FRAG_N + lane_row(lane) * LANE_COLUMNS; }
DEVICE u32 weights_offset(u32 lane) { return cell_of(lane) * (BLOCK / 2); }

// Turns a fragment's k-tile from memory order, 16 lanes to a row, into one block a lane. The xor
// keeps both the writes and the reads off each other's LDS banks.
DEVICE Block gather(Block values, Words (&staging)[FRAG_M][16], u32 lane) {
  auto place = [&](u32 row, u32 unit) -> Words& { return staging[row][unit ^ (row + 4) % 16]; };
  UNROLLED (u32 i = 0; i < 4; ++i) place(i * FRAG_M / 4 + lane / 16, lane % 16) = values[i];
  sync_wave();
  UNROLLED (u32 i = 0; i < 4; ++i) values[i] = place(lane_row(lane), lane_block(lane) * 4 + i);
  sync_wave();
  return values;
}
