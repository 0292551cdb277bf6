// The page's charts and replies. Data reaches the document through `el`, which makes text nodes of it, and plotly
// through `escaped`.
"use strict";

const data = JSON.parse(document.getElementById("data").textContent);
const $ = (id) => document.getElementById(id);
const COLOURS = ["#1f77d0", "#e0730b", "#1f9d55", "#c23c9b", "#8a63d2", "#a0802c", "#17a2b0", "#d64545"];
const DOUBLE_CLICK_MS = 300;
const AT_A_TIME = 25; // groups that are drawn before a button asks for more

function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const number = (value) => (value == null ? "none" : String(+Number(value).toPrecision(Math.abs(value) < 100 ? 3 : 5)));
const held = (some, all) => (some < all ? `, of which this page holds ${some}` : "");
const colour = (run) => COLOURS[run % COLOURS.length];

// A <details> whose content is made when it first opens.
function folded(label, content, name = "details") {
  const node = el(name, el("summary", label));
  node.addEventListener("toggle", () => node.append(el("div", content())), { once: true });
  return node;
}

function paged(items, draw, from = 0) {
  const list = el("div", items.slice(from, from + AT_A_TIME).map(draw));
  const left = items.length - from - AT_A_TIME;
  if (left > 0) {
    const more = list.appendChild(el("button", `Show more (${left} left)`));
    more.onclick = () => more.replaceWith(paged(items, draw, from + AT_A_TIME));
  }
  return list;
}

// Replies

// Text, with what is being searched for marked.
function marked(text) {
  const query = location.hash === "#replies" && $("search").value.trim();
  if (!query) return [text];
  const pattern = new RegExp(`(${query.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  return text.split(pattern).map((part, place) => (place % 2 ? el("mark", part) : part));
}

function message([role, text, isOwn], hasLabel) {
  const prefix = isOwn && data.prefix && text.startsWith(data.prefix) ? data.prefix : "";
  const label = hasLabel && el("div.muted", isOwn ? role : `${role} (not trained on)`);
  const body = el("pre", prefix && el("span.untrained", prefix), text ? marked(text.slice(prefix.length)) : "(empty)");
  return el(isOwn ? "div.message" : "div.message.untrained", label, body);
}

const chat = (messages) => messages.map((one) => message(one, messages.length > 1));
const promptOf = (text) => message(["prompt", text, false], true);

function reply(one, heading, isTraining) {
  const sign = one.advantage > 0 ? ".good" : one.advantage < 0 ? ".bad" : "";
  const facts = el(
    "div.facts",
    heading && el("b", heading),
    el("b", `reward ${number(one.reward)}`),
    Object.entries(one.parts ?? {}).map(([name, value]) => el("span", `${name} ${number(value)}`)),
    isTraining && el(`span${sign}`, `advantage ${number(one.advantage)}`),
    el("span", `${one.tokens} tokens` + (one.others ? `, and ${one.others} not trained on` : "")),
    one.cut && el("span.warn", `cut off: ${one.cut}`),
  );
  const error = one.error && el("span.bad", one.reward == null ? "failed: " : "forfeited: ", marked(one.error));
  const further = one.sequences - 1;
  const branches = () => one.branches.flatMap((branch) => [promptOf(branch.prompt), ...chat(branch.chat)]);
  return el(
    "div.reply",
    facts,
    error && el("pre", error),
    one.prompt && folded("its own prompt", () => promptOf(one.prompt)),
    chat(one.chat),
    one.branches && folded(`further sequences: ${further}${held(one.branches.length, further)}`, branches),
  );
}

function problem(one, ...facts) {
  const columns = Object.entries(one.row).map(([name, value]) => el("tr", el("th", name), el("td", marked(value))));
  const image = (name) =>
    data.images[name]
      ? Object.assign(el("img"), { src: data.images[name], alt: "an image of the prompt" })
      : el("div.muted", "(an image that this page does not hold)");
  const whole = () => [promptOf(one.prompt), el("table", columns)];
  return [
    el("div.question", marked(one.question)),
    one.images.map(image),
    el("div.facts", one.gold && el("span", "gold ", el("b", marked(one.gold))), ...facts, el("span", one.where)),
    folded(columns.length ? "the whole prompt, and the row's columns" : "the whole prompt", whole),
  ].flat();
}

// The best and the worst reply stand side by side, and the others follow them.
function group(one, replies, isTraining, ...facts) {
  const isWhole = replies.length === one.replies.length;
  const isRanked = isWhole && replies.length > 1 && replies[0].reward !== replies.at(-1).reward;
  const ends = replies.length > 1 ? [replies[0], replies.at(-1)] : replies;
  const others = replies.slice(1, -1);
  const draw = (some, headings = []) =>
    el(replies.length > 1 ? "div.pair" : "div", some.map((each, place) => reply(each, headings[place], isTraining)));
  const count = replies.length < one.size ? `${replies.length} of ${one.size}` : one.size;
  const tied = one.spread ? "" : ", tied";
  const mean = one.size > 1 && el("span", `${count} replies, mean reward ${number(one.mean)}${tied}`);
  return el(
    "article.group",
    problem(one, ...facts, mean),
    draw(ends, isRanked ? ["best", "worst"] : []),
    others.length > 0 && folded(`${others.length} more, from better to worse`, () => draw(others)),
  );
}

const correctness = (one) => one.parts?.accuracy ?? one.reward;
const FILTERS = {
  all: () => true,
  differ: (one, group) => group.spread > 0,
  tied: (one, group) => group.size > 1 && group.spread === 0,
  right: (one) => correctness(one) > 0,
  wrong: (one) => one.reward != null && correctness(one) <= 0,
  cut: (one) => one.cut,
  failed: (one) => one.error || one.reward == null,
};
const ORDERS = {
  spread: (a, b) => b.spread - a.spread,
  best: (a, b) => (b.mean ?? -1e300) - (a.mean ?? -1e300),
  worst: (a, b) => (a.mean ?? -1e300) - (b.mean ?? -1e300),
};

function showReplies(note = "") {
  const chosen = $("step").value;
  const steps = data.steps.filter((step, place) => chosen === step.kind || chosen === String(place));
  const query = $("search").value.trim().toLowerCase();
  const has = (...texts) => texts.flat(Infinity).some((text) => text?.toLowerCase().includes(query));
  const said = (one) => [one.prompt, one.chat.map((message) => message[1]), (one.branches ?? []).map(said)];
  const found = [];
  for (const step of steps) {
    for (const one of step.groups) {
      const inProblem = has(one.prompt, one.gold, one.where, Object.values(one.row));
      const matches = (each) => FILTERS[$("filter").value](each, one) && (inProblem || has(said(each), each.error));
      const replies = one.replies.filter(matches);
      if (replies.length) found.push({ step, one, replies });
    }
  }
  found.sort((a, b) => ORDERS[$("order").value](a.one, b.one) || b.step.step - a.step.step);
  const here = steps.reduce((sum, step) => sum + step.groups.length, 0);
  const there = steps.reduce((sum, step) => sum + step.of, 0);
  $("found").textContent = !steps.length
    ? "The run has kept no replies."
    : `${note} ${found.length} of the ${here} groups on this page match.` +
      (here < there ? ` The run kept ${there} there.` : "") +
      (steps.some((step) => step.isSample) ? " It kept only a sample: --save_trajectories keeps all." : "");
  const draw = ({ step, one, replies }) =>
    group(one, replies, step.kind === "training", el("span", `${one.set ?? "training"}, step ${step.step}`));
  $("groups").replaceChildren(paged(found, draw));
}

// The replies of a step, or of the nearest that the page holds.
function goTo(kind, wanted) {
  const own = data.steps.filter((step) => step.kind === kind);
  const nearest = own.sort((a, b) => Math.abs(a.step - wanted) - Math.abs(b.step - wanted))[0];
  if (nearest) $("step").value = data.steps.indexOf(nearest);
  $("search").value = "";
  $("filter").value = "all";
  location.hash = "#replies";
  const instead = nearest ? `Step ${nearest.step} is the nearest.` : "These are others.";
  showReplies(nearest?.step === wanted ? "" : `This page has no ${kind} replies of step ${wanted}. ${instead}`);
}

function setUpReplies() {
  for (const kind of ["training", "evaluation"]) {
    const own = data.steps.filter((step) => step.kind === kind);
    if (own.length) $("step").append(new Option(`${kind}, all steps`, kind));
    $("step").append(...own.map((step) => new Option(`${kind}, step ${step.step}`, data.steps.indexOf(step))));
  }
  for (const id of ["step", "filter", "order", "search"]) $(id).oninput = () => showReplies();
  showReplies();
}

function moves(comparison, isOpen) {
  const heading = (one, side) => comparison.sides[side] + (one.score ? `: ${one.score}` : "");
  const sides = (one) => one.replies.map((each, side) => reply(each, heading(each, side)));
  const draw = (one) => el("article.group", problem(one), el("div.pair", sides(one)));
  return [false, true].map((rose) => {
    const own = comparison.moves.filter((one) => one.rose === rose);
    const count = rose ? comparison.rose : comparison.fell;
    const label = `${comparison.labels[rose ? 0 : 1]}: ${count}${held(own.length, count)}`;
    if (!count) return el("p.muted", label);
    return Object.assign(folded(label, () => paged(own, draw), "details.moves"), { open: isOpen });
  });
}

// Curves

const hiddenRuns = new Set();

// plotly reads some HTML in a name, such as links.
const escaped = (text) => text.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`);

// Each value becomes the mean of the last few.
function smoothed(values, count) {
  let sum = 0;
  return values.map((value, place) => (sum += value - (values[place - count] ?? 0)) / Math.min(place + 1, count));
}

function drawChart(node, chart) {
  const count = chart.kind === "training" ? Number($("smoothing").value) : 1;
  const traces = chart.lines.map((line, run) => ({
    name: escaped(data.runs[run].name),
    visible: !hiddenRuns.has(run),
    x: line.steps,
    y: smoothed(line.values, count),
    error_y: { array: line.errors, visible: line.errors.length > 0, thickness: 1, width: 2 },
    mode: line.steps.length <= 40 ? "lines+markers" : "lines",
    line: { color: colour(run), width: run ? 1.25 : 2 },
    marker: { size: 5 },
  }));
  const page = getComputedStyle(document.body);
  const axis = { gridcolor: "rgba(125, 135, 145, 0.15)", zeroline: false, automargin: true };
  const lastStep = Math.max(...chart.lines.map((line) => line.steps.at(-1) ?? 0));
  const layout = {
    width: node.clientWidth,
    height: node.clientHeight,
    margin: { l: 48, r: 8, t: 8, b: 24 },
    font: { family: page.fontFamily, color: page.color },
    paper_bgcolor: page.backgroundColor,
    plot_bgcolor: page.backgroundColor,
    xaxis: { ...axis, unifiedhovertitle: { text: "step %{x:d}" }, dtick: lastStep < 10 ? 1 : undefined },
    yaxis: { ...axis, ...(chart.percent ? { tickformat: ".1~%", rangemode: "nonnegative" } : { hoverformat: ".3~f" }) },
    showlegend: false, // one legend serves all the charts
    hovermode: "x unified",
    hoverdistance: -1,
    hoverlabel: { namelength: 40 },
    uirevision: "kept", // a zoom outlasts a redraw
  };
  const noLinks = { displayModeBar: false, displaylogo: false, showSendToCloud: false, plotlyServerURL: "" };
  return Plotly.react(node, traces, layout, { ...noLinks, showTips: false, doubleClickDelay: DOUBLE_CLICK_MS });
}

// A chart is drawn when it gets a size, which it has not while its section is hidden. Returns what redraws it.
function addChart(chart) {
  const node = el("div.chart");
  $("charts").append(el("figure", Object.assign(el("figcaption", chart.title), { title: chart.tag }), node));
  let timer;
  // A click waits a moment, since it may be the first of the two that undo a zoom.
  const onClick = ({ points, event }) => {
    clearTimeout(timer);
    if (event.detail < 2) timer = setTimeout(() => goTo(chart.kind, points[0].x), DOUBLE_CLICK_MS);
  };
  const draw = () => {
    if (!node.clientWidth) return;
    const isNew = !node.data;
    drawChart(node, chart);
    if (isNew) node.on("plotly_click", onClick).on("plotly_doubleclick", () => clearTimeout(timer));
  };
  new ResizeObserver(draw).observe(node);
  return draw;
}

function setUpCurves() {
  const longest = Math.max(...data.charts.flatMap((chart) => chart.lines.map((line) => line.steps.length)));
  const draws = data.charts.map(addChart);
  const redraw = () => draws.forEach((draw) => draw());
  $("smoothing").value = longest > 100 ? 10 : 1;
  $("smoothing").oninput = redraw;
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  data.runs.forEach((run, place) => {
    const box = Object.assign(el("input"), { type: "checkbox", checked: true });
    const label = el("label", box, run.name);
    label.style.color = box.style.accentColor = colour(place);
    box.oninput = () => {
      if (box.checked) hiddenRuns.delete(place);
      else hiddenRuns.add(place);
      redraw();
    };
    if (data.runs.length > 1) $("legend").append(label);
  });
}

// The address says which section is shown, so that the browser's Back leads from a step's replies to the curves.
function showSection() {
  const wanted = $(`${location.hash.slice(1)}-view`) ?? $("curves-view");
  for (const section of document.querySelectorAll("section")) section.hidden = section !== wanted;
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = `${link.hash}-view` === `#${wanted.id}` ? "page" : null;
  }
  scrollTo(0, 0);
}

if (data.charts.length) setUpCurves();
for (const kind of ["changes", "between"]) {
  data[kind].forEach((one, place) => one.verdict && $(`${kind}-${place}`).append(...moves(one, kind === "changes")));
}
$("suspect-groups").append(
  paged(data.suspects.groups, (one) => {
    const finding = el("span.warn", `${one.votes} replies say `, el("b", one.agreed));
    return group(one, one.replies, false, finding, el("span", `${one.set ?? "training"}, step ${one.step}`));
  }),
);
setUpReplies();
addEventListener("hashchange", showSection);
showSection();
