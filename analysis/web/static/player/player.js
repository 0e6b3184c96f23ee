// The cursor that every picture and chart shares, and the controls that move it.
"use strict";

const DEFAULT_FPS = 30;
const MAX_LAG = 3; // In strides. It is less than PICTURES_AHEAD.
const MIN_SPAN = 8;
const MARK_SPACING = 0.06; // Of the time line. Marks that are closer share a button.

/** What is chosen in the picker of a view or a chart, as a position among its labels. It is kept by label. */
function picked(title, labels) {
  return Math.max(0, labels.indexOf(fields.get(`pick.${title}`)));
}

function pickFrom(picker, title) {
  picker.onchange = () => player.change({ [`pick.${title}`]: picker.selectedIndex ? picker.value : "" });
}

class Player {
  root = byId("player");
  panes = [];
  active = false; // Whether the panes are those of the address.
  shown = 0; // The displayed step. It follows `step` as soon as its pictures are decoded.
  stride = 1; // How many steps playback moves at a time.

  constructor() {
    byId("play").onclick = () => this.play(!this.playing);
    byId("back").onclick = () => this.seek(this.step - 1);
    byId("forward").onclick = () => this.seek(this.step + 1);
    byId("zoom-in").onclick = () => this.zoom(1 / 3);
    byId("zoom-out").onclick = () => this.zoom(3);
    byId("scrubber").oninput = ({ target }) => this.seek(target.valueAsNumber);
    byId("scrubber").onpointerdown = byId("step").onfocus = () => this.play(false);
    byId("speed").onchange = ({ target }) => this.change({ speed: target.value === "1" ? "" : target.value });
    byId("step").oninput = () => (this.typing = true);
    byId("step").onchange = byId("step").onblur = ({ target }) => {
      if (!this.typing) return;
      this.typing = false;
      this.seek(target.value ? target.valueAsNumber : this.step);
    };
    byId("step").addEventListener("keydown", ({ key }) => key === "Enter" && this.root.focus({ preventScroll: true }));
    byId("compare").onchange = ({ target }) => {
      const other = target.value ? { ...JSON.parse(target.value), agent: this.panes[0].chosenAgent } : {};
      changeFields(choiceFields(other, "2"));
    };
    document.addEventListener("pointerdown", () => (this.pointed = true));
    document.addEventListener("keydown", (event) => this.press(event));
  }

  get step() {
    return clamp(Math.round(Number(fields.get("step"))) || 0, 0, this.last);
  }

  /** The steps that the charts span. */
  get window() {
    const [first, given] = (fields.get("zoom") ?? "").split("-").map((text) => Math.floor(Number(text))),
      span = Math.min(given > 0 ? given : Infinity, this.last + 1);
    return { first: clamp(first || 0, 0, this.last + 1 - span), span };
  }

  title() {
    return this.panes[0] && `${this.panes[0].header.run} · episode ${this.panes[0].header.episode}`;
  }

  async show(signal) {
    const sides = SIDES.filter((side) => fields.has(`run${side}`)),
      headers = await Promise.all(sides.map((side, at) => this.header(side, this.active && this.panes[at], signal)));
    signal.throwIfAborted();
    const kept = headers.map((header, at) => this.panes[at]?.header.base === header.base && this.panes[at]);
    if (kept.includes(false) || kept.length !== this.panes.length)
      this.install(headers.map((header, at) => kept[at] || new Pane(header, sides[at])));
    // The address may have given a run's id or its former name, and no episode.
    headers.forEach((header, at) => {
      amend({ [`run${sides[at]}`]: header.run, [`episode${sides[at]}`]: header.episode });
      this.panes[at].describe(header);
    });
    writeAddress();
    const [{ related }, other] = headers,
      unlisted = other && !related.some((one) => isSameEpisode(one, other)) ? [other] : [];
    const options = [["with none", ""], ...episodeOptions([...related, ...unlisted])];
    offer(byId("compare"), options, other ? choiceText(other) : "");
    byId("speed").value = fields.get("speed") ?? 1;
    byId("speed").value ||= 1;
    this.markTimeLine();
    review?.show();
    this.active = true;
    if (this.playing) this.update();
    else this.seek(this.step);
  }

  /** A run that is being shown in a `pane` is followed through a rename. */
  async header(side, pane, signal) {
    const choice = { run: fields.get(`run${side}`), episode: fields.get(`episode${side}`) },
      followed = pane && (await source.episode({ ...choice, runId: pane.header.runId }, signal).catch(unlessGone));
    return unpackAll(followed || (await source.episode(choice, signal)));
  }

  install(panes) {
    for (const pane of this.panes) if (!panes.includes(pane)) pane.close();
    Object.assign(this, { panes, last: Math.max(0, ...panes.map(({ header }) => header.steps)) });
    replaceKeepingFocus(byId("panes"), panes.map(({ root }) => root));
    delete this.root.dataset.step;
    byId("step").max = byId("scrubber").max = this.last;
    byId("steps").textContent = whole(this.last);
  }

  /** Buttons under the scrubber for the notes on steps, and for the step at which a branch left its parent. */
  markTimeLine() {
    const marks = this.panes.flatMap(({ header: { notes, parent } }) => [
      ...notes.filter(({ step }) => step !== null),
      ...(parent ? [{ step: parent.step, text: "the branch leaves its parent", isBranch: true }] : []),
    ]);
    const clusters = [];
    for (const mark of marks.sort((a, b) => a.step - b.step)) {
      if (mark.step - clusters.at(-1)?.[0].step <= MARK_SPACING * this.last) clusters.at(-1).push(mark);
      else clusters.push([mark]);
    }
    const button = (near) => {
      const title = near.map(({ step, text }) => `Step ${whole(step)}: ${text}`).join("\n"),
        className = near.some(({ isBranch }) => isBranch) ? "branched" : "noted";
      const onclick = () => {
        this.play(false);
        this.seek((near.find(({ step }) => step > this.step) ?? near[0]).step);
      };
      const made = element("button", { className, title, ariaLabel: title, onclick }, near.length > 1 && String(near.length));
      made.style.left = `${(100 * near[0].step) / (this.last || 1)}%`;
      return asItem(made, "mark", near[0].step);
    };
    replaceKeepingFocus(byId("time-marks"), clusters.map(button));
  }

  /** The address is about to change, and nothing that is under way may amend the next one. */
  stop() {
    this.active = false;
    this.play(false);
  }

  close() {
    this.stop();
    this.install([]);
  }

  /** Shows another episode from its start, with the same agent, pickers, speed and camera. */
  open(choice, side = "") {
    return changeFields({ ...choiceFields({ ...choice, agent: fields.get(`agent${side}`) }, side), step: 0, zoom: "" });
  }

  /** Changes fields of the address that need no new episode, and shows the result. */
  change(changes) {
    if (!this.active) return;
    amend(changes);
    this.update();
  }

  seek(step) {
    this.position = clamp(Math.round(step), 0, this.last);
    this.moveTo(this.position);
  }

  /** The charts' window follows a step that leaves it. */
  moveTo(step) {
    const { first, span } = this.window,
      isOutside = step < first || step >= first + span;
    this.change({ step, ...(isOutside && this.zoomField(step - span * (this.playing ? 0.1 : 0.5), span)) });
  }

  zoomField(first, span) {
    return { zoom: span > this.last ? "" : `${clamp(Math.round(first), 0, this.last + 1 - span)}-${span}` };
  }

  zoom(factor) {
    const span = Math.max(Math.round(this.window.span * factor), MIN_SPAN);
    this.change(this.zoomField(this.step - span / 2, span));
  }

  /** Pictures and values change together, and steps that are asked for faster than that are skipped. */
  async update() {
    const { panes } = this,
      isCurrent = () => this.active && panes === this.panes;
    this.stale = true;
    if (this.updating === panes) return;
    this.updating = panes;
    while (this.stale && isCurrent()) {
      this.stale = false;
      const { step } = this,
        shows = await Promise.all(panes.map((pane) => pane.prepare(step)));
      if (!isCurrent()) break;
      for (const show of shows) show();
      this.root.dataset.step = this.shown = step;
      byId("scrubber").value = this.step;
      if (!this.typing) byId("step").value = this.step;
      byId("zoom-out").ariaDisabled = this.window.span > this.last;
      byId("zoom-in").ariaDisabled = this.window.span <= MIN_SPAN;
    }
    if (this.updating === panes) this.updating = null;
  }

  play(playing) {
    if (this.playing && !playing) writeAddress();
    this.playing = byId("play").ariaPressed = playing && this.active;
    cancelAnimationFrame(this.animation);
    if (!this.playing) return;
    if (this.step === this.last) this.seek(0);
    const pace = new Pace();
    this.stride = pace.stride(this.rate());
    this.update(); // Starts to load the pictures ahead.
    let before;
    const tick = (now) => {
      const rate = this.rate(),
        seconds = Math.min(now - (before ?? now), 250) / 1000; // A hidden tab gets no ticks.
      before = now;
      this.stride = pace.stride(rate);
      // The clock waits for late pictures, since running on would make every one of them come too late.
      const onTime = this.position + rate * seconds;
      this.position = Math.min(onTime, Math.max(this.step, this.shown + MAX_LAG * this.stride));
      pace.count(seconds, (onTime - this.position) / rate);
      const due = Math.floor(this.position / this.stride) * this.stride;
      if (due > this.step) this.moveTo(Math.min(due, this.last));
      if (this.step === this.last) this.play(false);
      else this.animation = requestAnimationFrame(tick);
    };
    this.animation = requestAnimationFrame(tick);
  }

  /** Steps a second. */
  rate() {
    return (this.panes[0].header.fps ?? DEFAULT_FPS) * byId("speed").value;
  }

  /** Makes a click or a drag on an element seek among the steps that it spans. */
  seekOn(target, windowOf) {
    target.onpointerdown = (down) => {
      if (down.button || down.target.matches("button")) return;
      // The root takes the drag, since another agent's turn may take the element away.
      const { root } = this,
        { left, width } = target.getBoundingClientRect();
      const seek = ({ clientX }) => {
        const { first, span } = windowOf();
        this.seek(first + clamp(Math.floor(((clientX - left) / width) * span), 0, span - 1));
      };
      root.setPointerCapture(down.pointerId);
      root.onpointerup = root.onpointermove = (event) => root.hasPointerCapture(event.pointerId) && seek(event);
      this.play(false);
      if (down.pointerType !== "touch") seek(down); // A finger may be about to scroll.
    };
  }

  /** A control that was reached with Tab keeps its own keys. One that was merely clicked does not. */
  press(event) {
    const { key, target } = event;
    if (key === "Tab") this.pointed = false;
    if (!this.active || event.ctrlKey || event.metaKey || event.altKey || target.type === "number") return;
    const owners = key === " " ? "a, button, summary, select, .ghost input" : "select, .opacity input";
    if (!this.pointed && target.matches(owners)) return;
    const stride = event.shiftKey ? 10 : 1;
    const steps = { ArrowLeft: this.step - stride, ArrowRight: this.step + stride, Home: 0, End: this.last };
    const zooms = { "+": 1 / 3, "=": 1 / 3, "-": 3 };
    if (key in steps) {
      this.play(false);
      this.seek(steps[key]);
    } else if (key in zooms) this.zoom(zooms[key]);
    else if (key === " ") this.play(!this.playing);
    else return;
    event.preventDefault();
  }
}
