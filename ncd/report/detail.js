// The panel of the chosen detector. The page's one script is this file, and then page.js.
"use strict";

function profile(medians, sides) {
  if (!medians) return [element("h4", "", "This neuron's class profile was left out for size.")];
  const wide = data.classes.some((name) => name.length > 4);
  const order = medians.map((_, index) => index).sort((a, b) => medians[b] - medians[a]);
  const kinds = [
    ["+", "present", "Median response to classes with the concept"],
    ["-", "absent", "To classes without it"],
    [".", "neither", "To classes where it does not apply"],
  ];
  return kinds.flatMap(([mark, style, title]) => {
    const bars = order.filter((index) => sides[index] === mark).map((index) => bar(data.classes[index], medians[index] / 100));
    const list = element("div", wide ? "bars wide" : "bars", ...bars);
    return bars.length ? element("div", `side ${style}`, element("h4", "", `${title} (${whole(bars.length)})`), list) : [];
  });
}

function strongest(scores, row) {
  if (!scores) return [element("h4", "", "This neuron's other scores were left out for size.")];
  const others = scores.filter(([concept]) => concept !== cells.concept[row]);
  const every = [[cells.concept[row], cells.score[row], 1], ...others].sort((a, b) => Math.abs(b[1]) - Math.abs(a[1]));
  const bars = every.map(([concept, score, isDetected]) => {
    const made = bar(data.scored[concept], score, isSigned ? Math.abs(score) : score / every[0][1]);
    made.classList.add(!isDetected ? "neither" : score > 0 ? "present" : "absent");
    return made;
  });
  const title = "Its strongest concepts" + (every.every((each) => each[2]) ? "" : ", in colour if it detects them");
  return [element("h4", "", title), element("div", "bars wide", ...bars)];
}

function bar(name, value, share = value) {
  const [label, fill] = [element("span", "name", name), element("div", "")];
  label.title = name;
  fill.style.width = `${100 * Math.max(0, Math.min(share, 1))}%`;
  return element("div", "bar", label, element("div", "track", fill), element("span", "number", decimal(value)));
}

function topSamples(top, concept) {
  if (!top) return [element("h4", "", "This neuron's top samples were left out for size.")];
  const list = element("div", "samples");
  const lit = data.top.cut ? "where the neuron is above its cutoff" : "by activation, from the median of these to the highest";
  let key = "";
  for (const [place, activation, map] of top) {
    const sample = data.top.samples[place];
    const content = data.top.contents[sample.content] ?? {};
    const figure = element("figure", "", caption(sample, concept, Boolean(content.image && map)));
    figure.title = `Activation ${activation}`;
    if (content.image && map) {
      const mask = content.masks?.[concept];
      const pictures = [veiled(content.image, sample, map, 5), ...(mask ? [veiled(content.image, sample, mask, 1)] : [])];
      figure.prepend(element("div", "maps", ...pictures));
      list.classList.toggle("pairs", Boolean(mask));
      key = mask ? `Left: lit ${lit}. Right: the cells with ${data.concepts[concept]}.` : `Lit ${lit}.`;
      if (sample.values) key += " Values are those of the top cell.";
    } else if (content.image) {
      figure.prepend(picture(content.image, sample));
    } else if (content.audio) {
      figure.prepend(player(content));
      list.classList.add("texts");
    } else if (content.text || content.tokens) {
      figure.prepend(element("blockquote", "", ...(content.tokens ? tokens(content, sample.position, map) : [content.text])));
      list.classList.add("texts");
      if (map) key = `The top token is underlined. Tokens are shaded ${lit}.`;
    }
    list.append(figure);
  }
  const title = `${data.top.grid ? "Items" : "Samples"} that drive it most${"label" in data.top.samples[0] ? ", with their class" : ""}`;
  return [element("h4", "", title), ...(key ? [element("p", "key", key)] : []), list];
}

const whereIs = ({ item, position }) => `item ${item}` + (position < 0 ? "" : `, position ${position}`);
const picture = (src, sample) => Object.assign(new Image(), { src, alt: whereIs(sample) });

function caption(sample, concept, isMapped) {
  const parts = "label" in sample ? [element("b", "", sample.label), " · "] : [];
  if (sample.values) {
    const value = concept in sample.values ? sample.values[concept] : 0;
    const spelled = { real: String(value).replace("-", "−"), share: `${Math.round(100 * value)}%` }[data.kinds[concept]];
    const said = value === null ? "unknown" : (spelled ?? (value ? "yes" : "no"));
    parts.push(element("span", "value", `${data.concepts[concept]} = ${said}`), " · ");
  }
  return element("figcaption", "", ...parts, isMapped ? `item ${sample.item}` : whereIs(sample));
}

// An image under a veil with a digit per cell: dark at "0", clear at "9", and grey at ".". Dark
// things hardly show as lit, so the cells from `least` on are outlined too.
function veiled(src, sample, digits, least) {
  const [rows, columns] = data.top.grid;
  const side = Math.ceil(192 / columns);
  const veil = Object.assign(element("canvas", ""), { width: side * columns, height: side * rows });
  const [pen, outline] = [veil.getContext("2d"), new Path2D()];
  const isLit = (row, column) => column >= 0 && column < columns && digits[row * columns + column] >= least;
  [...digits].forEach((digit, cell) => {
    const [row, column] = [Math.floor(cell / columns), cell % columns];
    pen.fillStyle = digit === "." ? "rgb(160 160 160 / 0.85)" : `rgb(0 0 0 / ${0.55 * (1 - digit / 9)})`;
    pen.fillRect(side * column, side * row, side, side);
    if (isLit(row, column) !== isLit(row - 1, column)) outline.rect(side * column, side * row - 1, side, 2);
    if (isLit(row, column) !== isLit(row, column - 1)) outline.rect(side * column - 1, side * row, 2, side);
  });
  pen.fillStyle = "#f0e442";
  pen.fill(outline);
  return element("div", "veiled", picture(src, sample), veil);
}

function tokens({ tokens, first, more }, position, map = "") {
  // Tokens that bring their own spaces get no others.
  const gap = tokens.some((token) => /^\s+\S/.test(token)) ? "" : " ";
  const nodes = tokens.flatMap((token, index) => {
    const node = element(first + index === position ? "mark" : "span", "", token);
    node.style.background = `rgb(86 180 233 / ${(0.75 * (Number(map[index]) || 0)) / 9})`;
    return index ? [gap, node] : [node];
  });
  return [first ? "… " : "", ...nodes, more ? " …" : ""];
}

function player({ audio, seconds: [start, end], marked, peaks }) {
  const wave = Object.assign(element("canvas", ""), { width: 3 * peaks.length, height: 64 });
  const pen = wave.getContext("2d");
  if (marked) {
    const [left, right] = marked.map((second) => (wave.width * (second - start)) / (end - start));
    pen.fillStyle = "#f5c566";
    pen.fillRect(left, 0, Math.max(right - left, 3), 64);
  }
  pen.fillStyle = "#59626e";
  peaks.forEach((peak, index) => pen.fillRect(3 * index, 31 - 0.3 * peak, 2, 2 + 0.6 * peak));
  wave.title = `${start.toFixed(2)} to ${end.toFixed(2)} s`;
  return element("div", "clip", wave, Object.assign(element("audio", ""), { controls: true, src: audio }));
}

