// What outlasts the page: saved figures, and the reader's choices.

function wrapped(text, width) {
  const lines = [""];
  for (const word of text.split(" ")) {
    if (lines.at(-1) && widest([lines.at(-1) + word]) > width) lines.push("");
    lines[lines.length - 1] += `${word} `;
  }
  return lines;
}

/** A copy of a figure's drawing, under lines that say what it shows. */
function titled(figure) {
  const drawing = figure.querySelector("svg").cloneNode(true), size = (name) => Number(drawing.getAttribute(name));
  const caption = figure.querySelector("figcaption span").textContent, width = Math.max(360, size("width"));
  const lines = [DATA.model, figure.dataset.choice, caption].filter(Boolean).flatMap((text) => wrapped(text, width - 8));
  const top = 17 * lines.length + 12, height = top + size("height");
  const svg = add(document.createDocumentFragment(), "svg", { width, height, "font-family": FONT, "font-size": 12, fill: INK });
  add(svg, "rect", { width, height, fill: "#fff" });
  lines.forEach((line, i) => label(svg, 4, 12 + 17 * i, line.trim()));
  svg.appendChild(drawing).setAttribute("y", top);
  return svg;
}

async function save(figure, format) {
  const svg = titled(figure);
  let href = `data:image/svg+xml;charset=utf-8,${encodeURIComponent(new XMLSerializer().serializeToString(svg))}`;
  if (format === "png") {
    const image = Object.assign(new Image(), { src: href });
    await image.decode();
    const canvas = Object.assign(document.createElement("canvas"), { width: 3 * image.width, height: 3 * image.height });
    canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
    href = canvas.toDataURL();
  }
  const name = [DATA.title, figure.id, figure.dataset.choice].join(" ").match(/[\p{L}\p{N}]+/gu).join("-");
  Object.assign(document.createElement("a"), { href, download: `${name}.${format}` }).click();
}

for (const figure of document.querySelectorAll("figure")) {
  for (const format of ["svg", "png"]) {
    const button = html(figure.querySelector("figcaption"), "button", format.toUpperCase());
    button.title = `Save this figure as ${format.toUpperCase()}`;
    button.addEventListener("click", () => save(figure, format));
  }
}

// After Back, a browser would set the controls again without telling the figures. So they have autocomplete="off",
// and the page keeps the choices itself. They are set in the page's order, since a kind decides its layers.
const controls = [...document.querySelectorAll("select, input")];
for (const control of controls) {
  const value = history.state?.[control.id] ?? control.value;
  if (value !== control.value && (!control.options || value < control.options.length)) choose({ [control.id]: value });
}
for (const control of controls) {
  control.addEventListener("input", () => history.replaceState(Object.fromEntries(controls.map(({ id, value }) => [id, value])), ""));
}
