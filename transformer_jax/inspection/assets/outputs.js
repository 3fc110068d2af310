// Parts 5 to 7: context, the residual stream and the softmax.

function drawContext() {
  const { tokens, context, updates, stream } = DATA.stacks[STACKS[chosen("stack")]], token = chosen("followed");
  const depths = range(stream.shape[0]), all = range(tokens.length), name = bare(tokens[token]);
  const choice = `In the ${STACKS[chosen("stack")]}, token “${name}”`;

  const width = roomIn("path"), map = canvasOf("path", width, 300, choice);
  const along = (axis) => depths.flatMap((d) => all.map((i) => context.places.at(d, i, axis)));
  const x = scale(along(0), 40, width - 40), y = scale(along(1), 280, 20);
  const path = (i) => depths.map((d) => [x(context.places.at(d, i, 0)), y(context.places.at(d, i, 1))]);
  for (const i of all) curve(map, path(i), FAINT, 1, false);
  curve(map, path(token), ORANGE, 2.5);
  const at = ([px, py], text, style) => ({ x: px, y: py, text, style });
  scatterLabels(map, width, [
    at(path(token)[0], `${name}, in`, CHOSEN),
    at(path(token).at(-1), `${name}, out`, CHOSEN),
    ...all.filter((i) => i !== token).map((i) => at(path(i).at(-1), bare(tokens[i]), { fill: SOFT })),
  ]);

  const drift = chart("drift", depths.length, context.toInput.values, "Layers passed", "Similarity to the input", choice);
  const line = (i) => depths.map((d) => [drift.x(d), drift.y(context.toInput.at(d, i))]);
  for (const i of all) curve(drift.svg, line(i), FAINT, 1, false);
  curve(drift.svg, line(token), ORANGE, 2.5);
  label(drift.svg, 62, 12, name, CHOSEN);

  const titles = { self_attention: "Self-attention", cross_attention: "Cross", feed_forward: "Feed-forward" };
  const parts = Object.keys(titles).filter((part) => updates[part].some(Boolean)), layers = depths.slice(0, -1);
  const sizes = parts.map((part) => layers.map((l) => updates[part][l]?.at(token) ?? 0));
  const bars = chart("updates", layers.length, sizes.flat(), "Layer", `Length added to “${name}”`, choice);
  const bar = (0.8 * (bars.x(1) - bars.x(0))) / parts.length;
  sizes.forEach((row, p) => row.forEach((size, l) => add(bars.svg, "rect", {
    x: bars.x(l) + bar * (p - parts.length / 2), y: bars.y(size), width: bar * 0.92, height: bars.y(0) - bars.y(size), fill: PALETTE[p],
  })));
  legend(bars.svg, parts.map((part) => titles[part]));
  for (const l of layers.filter((l) => !parts.some((part) => updates[part][l]))) {
    label(bars.svg, bars.x(l), bars.y(0) - 6, "not recorded", { ...turned(bars.x(l), bars.y(0) - 6), fill: SOFT });
  }

  const lengths = depths.map((d) => stream.at(d, token));
  const growth = chart("stream", depths.length, lengths, "Layers passed", `Length of “${name}”`, choice);
  curve(growth.svg, lengths.map((length, d) => [growth.x(d), growth.y(length)]), INK);
}

function resetContext() {
  const { tokens } = DATA.stacks[STACKS[chosen("stack")]];
  tokenOptions("followed", tokens, wordPlaces(tokens).at(-1));
}

options("stack", STACKS, 0);
resetContext();
$("stack").addEventListener("input", resetContext);
live(drawContext, "stack", "followed");

if ($("compared")) live(function drawCompared() {
  const { words, similarity } = DATA.compared;
  const { svg, x, y } = chart("compared", similarity.shape[1], [1, ...similarity.values], "Layers passed", "Similarity to itself");
  words.forEach((_, w) => curve(svg, similarity.row(w).map((value, d) => [x(d), y(value)]), PALETTE[w]));
  legend(svg, words.map((word) => bare(word, 10)));
});

function drawSoftmax() {
  const { temperatures, pieces, best, logits, normalisers } = DATA.softmax, tokens = DATA.stacks.decoder.tokens;
  const [depth, position, stop] = ["depth", "position", "temperature"].map(chosen), depths = range(best.shape[0]);
  showValue("depth");
  showValue("temperature", temperatures[stop]);
  const guess = (d, i, rank = 0) => ({
    name: pieces[best.at(d, i, rank)],
    p: Math.exp(logits.at(d, i, rank) / temperatures[stop] - normalisers.at(d, i, stop)),
  });

  function barList(id, rows, marked, choice) {
    const width = roomIn(id), left = widest(rows.map((row) => row.name), 13) + 14, step = Math.max(17, Math.min(28, 308 / rows.length));
    const svg = canvasOf(id, width, step * rows.length + 4, choice);
    rows.forEach(({ name, p }, r) => {
      const middle = step * (r + 0.5), length = p * (width - left - 56);
      label(svg, left - 8, middle, name, { ...END, "font-size": 13 });
      add(svg, "rect", { x: left, y: middle - step * 0.36, width: length, height: step * 0.72, rx: 2, fill: r === marked ? ORANGE : BLUE });
      label(svg, left + length + 6, middle, percent(p), { class: "probability", fill: SOFT });
    });
  }
  const top = range(best.shape[2]).map((rank) => guess(depth, position, rank));
  const rest = { name: "all others", p: Math.max(0, 1 - top.reduce((sum, { p }) => sum + p, 0)) };
  const after = `After “${bare(tokens[position])}”`, heat = `temperature ${temperatures[stop]}`;
  barList("next", [...top.map(({ name, p }) => ({ name: visible(name), p })), rest], 0, `${after}, ${depth} layers, ${heat}`);
  barList("guesses", depths.map((d) => ({ name: `${visible(guess(d, position).name)}  (${d})`, p: guess(d, position).p })), depth, `${after}, ${heat}`);

  const cell = Math.max(74, Math.min(120, (roomIn("lens") - 64) / tokens.length)), step = 22;
  const svg = canvasOf("lens", 46 + cell * tokens.length, step * (depths.length + 1) + 6, `At ${heat}`);
  label(svg, 40, 12, "Layers", { ...END, fill: SOFT });
  for (const d of depths) label(svg, 36, step * (d + 1.5) + 2, d, { ...END, fill: SOFT });
  tokens.forEach((token, i) => {
    label(svg, 44 + cell * (i + 0.5), 12, bare(token, 9), { ...MIDDLE, "font-weight": 700 });
    for (const d of depths) {
      const { name, p } = guess(d, i), group = pickable(add(svg, "g"), () => choose({ position: i, depth: d }));
      const frame = i === position && d === depth ? { stroke: ORANGE, "stroke-width": 2.5 } : { stroke: "#eef1f5" };
      add(group, "rect", { x: 45 + cell * i, y: step * (d + 1) + 3, width: cell - 3, height: step - 3, fill: css(strength(p)), ...frame });
      label(group, 44 + cell * (i + 0.5), step * (d + 1.5) + 1, bare(name, 9), { ...MIDDLE, fill: p > 0.6 ? "#fff" : INK });
    }
  });
}

tokenOptions("position", DATA.stacks.decoder.tokens);
slider("depth", DATA.softmax.best.shape[0] - 1, DATA.softmax.best.shape[0] - 1);
slider("temperature", DATA.softmax.temperatures.length - 1, DATA.softmax.temperatures.indexOf(1));
live(drawSoftmax, "position", "depth", "temperature");
