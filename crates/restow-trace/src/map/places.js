// Where an allocation can be, and the ways in which it gets there. The chart, the pages, the header
// and the tables all follow these two lists, so a further place needs an entry in each and its colours.

/** @typedef {{key: string, where: string, colour: string}} Place
 * Allocations there alternate between `colour` and that colour's `-other`. */

/** @type {Place} Allocations there lie in the pages. */
const DEVICE = { key: "device", where: "on the device", colour: "live" };
/** @type {Place} Allocations there have only a packed copy, which lies in the pages too. */
const PACKED = { key: "packed", where: "packed on the device", colour: "packed" };
/** @type {Place} */
const HOST = { key: "host", where: "on the host", colour: "parked" };
/** The places besides the pages. A journal gives no offsets there, so allocations are drawn end to end. */
const AWAY = [HOST];

/** @typedef {{to: Place | null, colour: string, did: string, traffic?: {mark: string, total: string, key: string}}} Way
 * An allocation goes `to` a place, or stays where it is if only its bytes are copied. A way that
 * copies bytes has `traffic`: the names of its mark under the chart, its total in the header and its colour in the pages. */

/** @type {Record<string, Way>} By the letter of the record, or by what a record does to a packed allocation. */
const WAYS = {
  m: { to: DEVICE, colour: "moved", did: "moved", traffic: { mark: "moves", total: "Moved", key: "just moved" } },
  h: { to: null, colour: "sent", did: "copied to the host", traffic: { mark: "to the host", total: "To the host", key: "just sent out" } },
  e: { to: HOST, colour: "sent", did: "left the device" },
  i: { to: DEVICE, colour: "fetched", did: "fetched back", traffic: { mark: "back", total: "Back from the host", key: "just fetched" } },
  pack: { to: null, colour: "packing", did: "packed", traffic: { mark: "packed", total: "Packed", key: "just packed" } },
  unpack: { to: DEVICE, colour: "unpacking", did: "unpacked", traffic: { mark: "unpacked", total: "Unpacked", key: "just unpacked" } },
  keepPacked: { to: PACKED, colour: "packing", did: "kept only packed" },
};
