// Part 4: attention.

const KINDS = Object.entries({ encoder: "Encoder", decoder: "Masked decoder", cross: "Cross" }).filter(([kind]) => DATA.attention[kind]);

function attentionView() {
  const [kind] = KINDS[chosen("kind")], data = DATA.attention[kind];
  const names = (stack) => DATA.stacks[stack].tokens.map((token) => bare(token, 12));
  const [layer, head, query] = ["layer", "head", "query"].map(chosen);
  return {
    ...data, layer, head, query,
    from: names(kind === "encoder" ? "encoder" : "decoder"),
    to: names(kind === "decoder" ? "decoder" : "encoder"),
    // The square root keeps small weights visible.
    colour: (l, h) => (i, j) => (data.mask.at(i, j) ? strength(Math.sqrt(data.weights.at(l, h, i, j))) : MASKED),
  };
}

function choose(values) {
  for (const [id, value] of Object.entries(values)) $(id).value = value;
  $(Object.keys(values)[0]).dispatchEvent(new Event("input"));
}

let frameHead;

function drawOverview() {
  const view = attentionView(), [layers, heads, rows, columns] = view.weights.shape;
  const cell = Math.max(22, Math.min(96, (roomIn("overview") - 40) / heads));
  const svg = canvasOf("overview", 40 + cell * heads, 38 + cell * layers);
  const box = (l, h) => ({ x: 38 + cell * h, y: 36 + cell * l, width: cell - 3, height: cell - 3 });
  label(svg, 38 + (cell * heads) / 2, 8, "Head", { ...MIDDLE, fill: SOFT });
  label(svg, 8, 36 + (cell * layers) / 2, "Layer", { ...MIDDLE, ...turned(8, 36 + (cell * layers) / 2), fill: SOFT });
  for (const h of range(heads)) label(svg, 37 + cell * (h + 0.5), 26, h, { ...MIDDLE, fill: SOFT });
  for (const l of range(layers)) {
    label(svg, 32, 35 + cell * (l + 0.5), l, { ...END, fill: SOFT });
    for (const h of range(heads)) pickable(pixels(svg, box(l, h), rows, columns, view.colour(l, h)), () => choose({ layer: l, head: h }));
  }
  const frame = add(svg, "rect", { ...box(0, 0), fill: "none", stroke: ORANGE, "stroke-width": 3 });
  frameHead = (l, h) => ["x", "y"].forEach((name) => frame.setAttribute(name, box(l, h)[name]));
}

function drawHeat({ from, to, layer, head, query, colour }) {
  const room = roomIn("heat") - widest(from) - 16, cell = Math.min(44, room / to.length), size = Math.min(12, cell * 1.05);
  const left = widest(from, size) + 10, top = widest(to, size) + 10, width = cell * to.length, height = cell * from.length;
  const svg = canvasOf("heat", left + width + 3, top + height + 34);
  pixels(svg, { x: left, y: top, width, height }, from.length, to.length, colour(layer, head));
  to.forEach((name, j) => label(svg, left + cell * (j + 0.5), top - 5, name, { "font-size": size, ...turned(left + cell * (j + 0.5), top - 5) }));
  from.forEach((name, i) => {
    label(svg, left - 6, top + cell * (i + 0.5), name, { ...END, "font-size": size, ...(i === query && CHOSEN) });
    pickable(add(svg, "rect", { x: 0, y: top + cell * i, width: left + width, height: cell, "fill-opacity": 0 }), () => choose({ query: i }));
  });
  add(svg, "rect", { x: left, y: top + cell * query, width, height: cell, fill: "none", stroke: ORANGE, "stroke-width": 2 });
  const bar = Math.min(120, width - 12), y = top + height + 14;
  pixels(svg, { x: left, y, width: bar, height: 9 }, 1, 50, (_, j) => strength(Math.sqrt(j / 49)));
  label(svg, left - 4, y + 5, 0, { ...END, fill: SOFT });
  label(svg, left + bar + 4, y + 5, 1, { fill: SOFT });
}

function drawLines({ from, to, weights, layer, head, query }) {
  const count = Math.max(from.length, to.length), step = Math.max(10, Math.min(40, 400 / count)), size = Math.min(12, step);
  const width = roomIn("lines"), left = widest(from, size) + 10, right = width - widest(to, size) - 10;
  const svg = canvasOf("lines", width, step * count + 8), y = (i, names) => 4 + (step * count * (i + 0.5)) / names.length;
  for (const i of [...range(from.length).filter((i) => i !== query), query]) {
    weights.row(layer, head, i).forEach((weight, j) => {
      if (weight < 0.02) return;
      const look = i === query ? { stroke: ORANGE, opacity: 0.35 + 0.65 * weight } : { stroke: BLUE, opacity: 0.45 * weight };
      add(svg, "line", { x1: left, y1: y(i, from), x2: right, y2: y(j, to), "stroke-width": 1 + 3.5 * weight, "stroke-linecap": "round", ...look });
    });
    const name = label(svg, left - 7, y(i, from), from[i], { ...END, "font-size": size, ...(i === query && CHOSEN) });
    pickable(name, () => choose({ query: i }));
  }
  to.forEach((name, j) => label(svg, right + 7, y(j, to), name, { "font-size": size }));
}

function drawQuery({ from, to, queries, keys, values, scores, weights, mask, layer, head, query }) {
  const shared = Math.floor((head * keys.shape[1]) / queries.shape[1]), width = Math.max(640, roomIn("query-detail") - 18);
  const left = widest([...to, `query: ${from[query]}`]) + 12, strip = (width - left - 90) / 3, step = 21;
  const [scoreAt, weightAt, valueAt] = [left + strip + 60, left + strip + 76, left + 2 * strip + 88];
  const svg = canvasOf("query-detail", width, step * (to.length + 3) + 24), y = (j) => step * (j + 2.5) + 6;
  const vector = (x, middle, numbers) => pixels(svg, { x, y: middle - 8, width: strip, height: 16 }, 1, numbers.length, (_, i) => signed(numbers[i]));
  label(svg, left - 8, 12, `query: ${from[query]}`, { ...END, ...CHOSEN });
  vector(left, 12, queries.row(layer, head, query));
  for (const [x, title, side] of [[left, "Keys"], [scoreAt, "Score", END], [weightAt, "Softmax"], [valueAt, "Values"]]) {
    label(svg, x, y(-1), title, { ...side, fill: SOFT, "font-weight": 600 });
  }
  const mixed = new Array(values.shape[3]).fill(0);
  to.forEach((name, j) => {
    const weight = weights.at(layer, head, query, j), value = values.row(layer, shared, j);
    label(svg, left - 8, y(j), name, { ...END, fill: mask.at(query, j) ? INK : SOFT });
    if (!mask.at(query, j)) return label(svg, left, y(j), "masked", { fill: SOFT, "font-style": "italic" });
    vector(left, y(j), keys.row(layer, shared, j));
    label(svg, scoreAt, y(j), scores.at(layer, head, query, j).toFixed(2), END);
    add(svg, "rect", { x: weightAt, y: y(j) - 7, width: weight * (strip - 50), height: 14, rx: 2, fill: BLUE });
    label(svg, weightAt + weight * (strip - 50) + 5, y(j), percent(weight), { class: "weight" });
    vector(valueAt, y(j), value);
    value.forEach((x, i) => (mixed[i] += weight * x));
  });
  label(svg, valueAt - 8, y(to.length) + 6, "Σ softmax · value =", { ...END, ...CHOSEN });
  vector(valueAt, y(to.length) + 6, mixed);
}

function drawHead() {
  const view = attentionView();
  frameHead(view.layer, view.head);
  [drawHeat, drawLines, drawQuery].forEach((draw) => draw(view));
}

function resetAttention() {
  const [kind] = KINDS[chosen("kind")], [layers, heads] = DATA.attention[kind].weights.shape;
  options("layer", range(layers), chosen("layer"));
  options("head", range(heads), chosen("head"));
  tokenOptions("query", DATA.stacks[kind === "encoder" ? "encoder" : "decoder"].tokens);
}

options("kind", KINDS.map(([, title]) => title), KINDS.length - 1);
resetAttention();
$("kind").addEventListener("input", resetAttention);
live(drawOverview, "kind");
live(drawHead, "kind", "layer", "head", "query");
