// The held address ranges, laid end to end and wrapped like text, with the live blocks in them.

const MAP = { rows: 8, rowHeight: 16 };

function mapSection(moment) {
  const { bytes, ranges, range_count, pieces, largest_gap_bytes } = moment.map;
  const rowBytes = bytes / MAP.rows;
  const colourOf = (owner) => (moment.holders.length ? holderColour(moment.holders[owner]) : "c0");

  const canvas = picture(MAP.rows * MAP.rowHeight, "Live blocks in the held address ranges", (pen, width) => {
    const fill = (colour, from, to, gap) => {
      pen.fillStyle = paint(colour);
      for (let row = Math.floor(from / rowBytes); row < MAP.rows && row * rowBytes < to; row++) {
        const [left, right] = [from, to].map((at) => Math.min(Math.max(at / rowBytes - row, 0), 1) * width);
        const wide = right - left;
        pen.fillRect(left, row * MAP.rowHeight, wide > 4 ? wide - gap : Math.max(wide, 0.6), MAP.rowHeight - 2);
      }
    };
    fill("idle", 0, bytes, 0);
    for (const [offset, extent, , , owner] of pieces) fill(colourOf(owner), offset, offset + extent, 1);
    pen.fillStyle = paint("ink");
    for (const [offset] of ranges) {
      const row = Math.floor(offset / rowBytes);
      pen.fillRect(Math.floor((offset / rowBytes - row) * width), row * MAP.rowHeight, 1, MAP.rowHeight - 2);
    }
  });

  const [pieceOffsets, rangeOffsets] = [pieces, ranges].map((rows) => rows.map(([offset]) => offset));
  canvas.onpointerleave = hideTip;
  canvas.onpointermove = (pointer) => {
    const row = Math.min(Math.max(Math.floor(pointer.offsetY / MAP.rowHeight), 0), MAP.rows - 1);
    const at = (row + pointer.offsetX / canvas.clientWidth) * rowBytes;
    const range = lastAtOrBefore(rangeOffsets, at);
    const [rangeStart, rangeEnd] = [rangeOffsets[range], rangeOffsets[range + 1] ?? bytes];
    const before = pieceOffsets[0] <= at ? lastAtOrBefore(pieceOffsets, at) : -1;
    const [offset, extent, live, blocks, owner] = pieces[before] ?? [0, 0];
    const holder = moment.holders[owner];
    const gap = Math.min(pieceOffsets[before + 1] ?? bytes, rangeEnd) - Math.max(offset + extent, rangeStart);
    showTip(pointer, [
      at < offset + extent
        ? [colourOf(owner), `${plural(blocks, "live block")}${holder ? `: ${holderName(holder)}` : ""}`, size(live)]
        : ["idle", "Not live", size(gap)],
      [null, `In the range at 0x${ranges[range][1]}`, size(rangeEnd - rangeStart)],
    ]);
  };

  const hint = `${size(bytes)} in ${plural(range_count, "range")}, each begun by a dark line. The largest gap is ${size(largest_gap_bytes)}.`;
  return card(`Address map at the ${moment.name}`, hint, canvas);
}
