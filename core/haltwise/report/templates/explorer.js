// The explorer of a report. Users' text reaches the page only as text nodes.
"use strict";
(() => {
  const PAGE = 25, MOST_CLASSES = 200, MOST_ROWS = 600;
  const byId = (name) => document.getElementById(`explorer-${name}`);
  const { logits, unknown, tints } = JSON.parse(byId("constants").textContent);
  const thresholds = logits.map((logit) => 1 / (1 + Math.exp(-logit)));
  let trace, depths, listed, page = 0, opened = null, loading = 0;
  let bar = null; // The slider's place among the thresholds, once it is in use.

  function element(tag, properties = {}, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }
  const text = (words) => element("bdi", {}, words);
  const row = (tag, cells) => element("tr", {}, ...cells.map((each) => element(tag, {}, each)));
  const cell = (column, index) => (column ? column.cells[column.codes[index]] : "");
  const bytes = (base64) => {
    const plain = atob(base64), made = new Uint8Array(plain.length);
    for (let at = 0; at < plain.length; at++) made[at] = plain.charCodeAt(at);
    return made;
  };
  const tintOf = (steps) => tints[Math.min(steps, tints.length) - 1];
  const shown = (score) => score.toFixed(score > 0.999 ? 6 : 3);
  const nameOf = (example) => cell(trace.input, example) || `example ${cell(trace.example, example)}`;

  function tinted(words, steps) {
    const made = element("span", {}, words);
    [made.style.background, made.style.color] = tintOf(steps);
    return made;
  }

  async function load() {
    const number = ++loading, packed = bytes(byId(`data-${byId("source").value}`).textContent);
    const found = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
    if (number !== loading) return;
    trace = found;
    trace.starts = [0];
    trace.counts.forEach((count, example) => trace.starts.push(trace.starts[example] + count));
    if (trace.courses) {
      trace.courses.scores = bytes(trace.courses.scores);
      trace.courses.found = new Uint16Array(bytes(trace.courses.found).buffer);
    }
    offer("class", trace.label ? trace.counts.map((_, example) => cell(trace.label, example)) : []);
    offer("region", trace.regions.flat());
    byId("answer").disabled = trace.correct.every((each) => each < 0);
    byId("move").checked = false;
    byId("move").disabled = !trace.courses?.scores.some((each) => each !== unknown);
    const nearest = thresholds.findLastIndex((each) => each <= (trace.threshold ?? 0.5));
    byId("threshold").value = Math.max(nearest, 0);
    opened = null;
    update();
  }

  /** Fills a filter with the commonest of these names. */
  function offer(filter, names) {
    const counts = new Map();
    for (const name of names) if (name) counts.set(name, (counts.get(name) ?? 0) + 1);
    const commonest = [...counts.keys()].sort((a, b) => counts.get(b) - counts.get(a)).slice(0, MOST_CLASSES).sort();
    byId(filter).replaceChildren(new Option("all", ""), ...commonest.map((each) => new Option(each.slice(0, 60), each)));
    byId(filter).disabled = !commonest.length;
  }

  /** As traced, or the first step at which its score reaches the slider's threshold. */
  function stepsOf(segment) {
    const { courses } = trace;
    if (bar === null || courses.scores[segment * courses.steps] === unknown) return trace.segments.steps[segment];
    let step = trace.least;
    while (step < trace.cap && courses.scores[segment * courses.steps + step - 1] <= bar) step++;
    return step;
  }

  function takenBy(example) {
    if (bar === null || example >= trace.opened) return trace.taken[example];
    let taken = 0;
    for (let segment = trace.starts[example]; segment < trace.starts[example + 1]; segment++) {
      taken += trace.segments.tokens[segment] * stepsOf(segment);
    }
    return taken;
  }

  function update() {
    bar = byId("move").checked ? +byId("threshold").value : null;
    const taken = trace.counts.map((_, example) => takenBy(example));
    depths = taken.map((each, example) => each / trace.lengths[example]);
    const [label, region, answer, least, most] = ["class", "region", "answer", "least", "most"].map((n) => byId(n).value);
    listed = [...depths.keys()].filter((example) =>
      (!label || cell(trace.label, example) === label) && (!region || trace.regions[example].includes(region)) &&
      (!answer || trace.correct[example] === +answer) &&
      (!least || depths[example] >= +least) && (!most || depths[example] <= +most));
    const key = {
      deepest: (example) => -depths[example],
      shallowest: (example) => depths[example],
      wrong: (example) => trace.correct[example],
      class: (example) => cell(trace.label, example),
      region: (example) => trace.regions[example].join() || "\uffff",
      order: (example) => example,
    }[byId("sort").value];
    const keys = depths.map((_, example) => key(example));
    listed.sort((a, b) => (keys[a] < keys[b] ? -1 : keys[a] > keys[b] ? 1 : a - b));

    const sum = (values) => listed.reduce((total, example) => total + values[example], 0);
    const mean = listed.length ? `, at ${(sum(taken) / sum(trace.lengths)).toFixed(2)} of ${trace.cap} steps a token` : "";
    byId("count").textContent = `${listed.length.toLocaleString("en")} of ${depths.length.toLocaleString("en")} examples${mean}. ${basis()}`;
    byId("threshold").disabled = bar === null;
    byId("threshold").setAttribute("aria-valuetext", shown(thresholds[byId("threshold").value]));
    turn(0);
    show();
  }

  function basis() {
    if (bar === null) return trace.threshold === null ? "As traced." : `As traced, at threshold ${trace.threshold}.`;
    const rest = trace.opened < trace.counts.length ? ` Only the first ${trace.opened} examples move.` : "";
    const how = trace.courses.isExact
      ? "These depths are exact."
      : "This is an estimate: the scores are from a run in which nothing halted, and halting one segment changes the others.";
    return `At threshold ${shown(thresholds[bar])}. ${how} Right and wrong stay as traced.${rest}`;
  }

  function turn(to) {
    const pages = Math.max(1, Math.ceil(listed.length / PAGE));
    page = Math.min(Math.max(to, 0), pages - 1);
    byId("page").textContent = `Page ${page + 1} of ${pages}`;
    byId("rows").replaceChildren(...listed.slice(page * PAGE, (page + 1) * PAGE).map((example) => {
      const open = element("button", { type: "button", id: `explorer-open-${example}` }, text(preview(example)));
      open.onclick = () => { opened = example; show(); byId("example").focus(); };
      const verdict = ["", "wrong", "right"][trace.correct[example] + 1];
      const labels = [cell(trace.label, example), trace.regions[example].join(", ")].map((each) => text(each.slice(0, 60)));
      return row("td", [open, depths[example].toFixed(2), labels[0], verdict, labels[1]]);
    }));
  }

  function segmentsOf(example) {
    return Array.from({ length: example < trace.opened ? trace.counts[example] : 0 }, (_, n) => trace.starts[example] + n);
  }

  function preview(example) {
    const words = segmentsOf(example).slice(0, 12).map((each) => cell(trace.segments.text, each)).join(" ").trim();
    return (words || nameOf(example)).slice(0, 80);
  }

  function show() {
    const panel = byId("example");
    panel.hidden = opened === null;
    if (opened === null) return;
    const segments = segmentsOf(opened), facts = [`${depths[opened].toFixed(2)} steps a token.`];
    for (const [name, column] of [["Label", trace.label], ["Answer as traced", trace.prediction]]) {
      if (column) facts.push(` ${name}: `, text(cell(column, opened)), ".");
    }
    const answers = trace.courses?.answers[opened] ?? [];
    panel.replaceChildren(
      element("button", { type: "button", className: "close", onclick: close }, "Close"),
      element("h3", {}, text(nameOf(opened))),
      element("p", {}, ...facts),
      ...(segments.length ? [picture(segments)] : [element("p", {}, "The page has no room for its segments. Compare fewer traces.")]),
      ...(answers.length ? [element("h4", {}, "The answer after each step, if nothing halts"),
        element("ol", {}, ...answers.map((each) => element("li", {}, text(each))))] : []),
      ...(segments.length ? table(segments) : []),
    );
  }

  function close() {
    const button = byId(`open-${opened}`) ?? byId("source");
    opened = null;
    show();
    button.focus();
  }

  /** Words as text. Places as a strip, a grid, or a grid for each stretch of time, with a frame round regions. */
  function picture(segments) {
    const { text: words, places, region } = trace.segments;
    if (words || !places) {
      const spans = segments.map((each) => {
        const span = tinted(cell(words, each) || "·", stepsOf(each));
        span.append(element("sub", {}, String(stepsOf(each))));
        span.className = cell(region, each) ? "marked" : "";
        return [span, " "];
      });
      return element("p", { className: "words", dir: "auto" }, ...spans.slice(0, 5 * MOST_ROWS).flat());
    }
    const sheets = new Map();
    for (const each of segments) {
      const at = cell(places, each), time = at.length === 6 ? `${at[2]} to ${at[5]} (${trace.unit})` : "";
      const box = { 2: [at[0], 0, at[1], 1], 4: at, 6: [at[0], at[1], at[3], at[4]] }[at.length];
      if (!sheets.has(time)) sheets.set(time, []);
      sheets.get(time).push([box, each]);
    }
    const isStrip = cell(places, segments[0]).length === 2;
    return element("div", { className: "sheets" }, ...[...sheets].slice(0, 16).map(([time, boxes]) =>
      element("figure", {}, sheet(boxes, isStrip), element("figcaption", {}, time))));
  }

  function sheet(boxes, isStrip) {
    const edge = (axis, pick) => boxes.reduce((found, [box]) => pick(found, box[axis]), boxes[0][0][axis]);
    const [left, top] = [edge(0, Math.min), edge(1, Math.min)];
    const [across, down] = [edge(2, Math.max) - left || 1, edge(3, Math.max) - top || 1];
    const scale = (isStrip ? 900 : 320) / (isStrip ? across : Math.max(across, down));
    const canvas = element("canvas", { width: across * scale, height: isStrip ? 48 : down * scale, role: "img", ariaLabel: "Depth over the input" });
    const pen = canvas.getContext("2d"), tall = canvas.height / down;
    const rectangle = ([x0, y0, x1, y1]) => [(x0 - left) * scale, (y0 - top) * tall, (x1 - x0) * scale, (y1 - y0) * tall];
    for (const [box, segment] of boxes) {
      pen.fillStyle = tintOf(stepsOf(segment))[0];
      pen.fillRect(...rectangle(box));
    }
    Object.assign(pen, { strokeStyle: "#d55e00", lineWidth: 2 });
    for (const [box, segment] of boxes) if (cell(trace.segments.region, segment)) pen.strokeRect(...rectangle(box));
    return canvas;
  }

  function table(segments) {
    const { courses } = trace, steps = courses ? Array.from({ length: trace.cap }, (_, n) => n + 1) : [];
    const isCut = segments.length > MOST_ROWS, own = trace.segments;
    const chosen = isCut ? [...segments].sort((a, b) => own.steps[b] - own.steps[a]).slice(0, MOST_ROWS) : segments;
    const rows = chosen.map((segment) => row("td", [
      text(cell(own.text, segment) || (cell(own.places, segment) || [segment - segments[0]]).join(", ")),
      text(cell(own.region, segment)),
      tinted(String(stepsOf(segment)), stepsOf(segment)),
      ...steps.map((step) => course(segment, step)),
    ]));
    const head = row("th", ["Segment", "Region", "Steps", ...steps.map((each) => `Step ${each}`)]);
    const note = courses
      ? "Each step has the segment's score for halting, and what the answer puts there, if nothing halts. Grey steps are not taken."
      : "This trace has no scores by step.";
    return [
      element("p", { className: "note" }, note + (isCut ? ` These are the deepest ${MOST_ROWS} of ${segments.length} segments.` : "")),
      element("div", { className: "wide tall", tabIndex: 0, role: "region", ariaLabel: "Segments" }, element("table", {}, head, ...rows)),
    ];
  }

  function course(segment, step) {
    const { scores, found, kinds, steps } = trace.courses, at = segment * steps + step - 1;
    const isAsked = step >= trace.least && step < trace.cap && scores[at] !== unknown;
    const score = isAsked ? shown(thresholds[scores[at] - 1] ?? 0) : "";
    return element("span", { className: step > stepsOf(segment) ? "skipped" : "" }, score, " ", text(kinds[found[at] ?? 0]));
  }

  byId("threshold").max = thresholds.length - 1;
  byId("controls").oninput = (event) => (event.target === byId("source") ? load() : trace && update());
  byId("previous").onclick = () => turn(page - 1);
  byId("next").onclick = () => turn(page + 1);
  byId("example").onkeydown = (event) => event.key === "Escape" && close();
  load();
})();
