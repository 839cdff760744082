// Decompression of the columns that packing.py writes.

const MAX_INT32 = 2 ** 31 - 1;

function decodeBase64(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return bytes;
}

function joinBytePlanes(planes, { length, factor, maximum }) {
  const values = maximum > MAX_INT32 ? new Float64Array(length) : new Int32Array(length);
  for (let start = 0, scale = factor; start < planes.length; start += length, scale *= 256) {
    for (let index = 0; index < length; index++) values[index] += planes[start + index] * scale;
  }
  return values;
}

async function unpackColumn(column) {
  const compressed = new Response(decodeBase64(column.deflated)).body;
  const response = new Response(compressed.pipeThrough(new DecompressionStream("deflate")));
  if (column.length === undefined) return response.json();
  return joinBytePlanes(new Uint8Array(await response.arrayBuffer()), column);
}

/** Replaces each packed column of `table` by a typed array, or an array of strings. */
export const unpackTable = (table) =>
  Promise.all(
    Object.entries(table ?? {}).map(async ([name, column]) => {
      if (column.deflated) table[name] = await unpackColumn(column);
    }),
  );
