// The cursor that every picture and chart shares, and the controls that move it.
"use strict";

const DEFAULT_FPS = 30;
const MAX_LAG = 3; // In strides. It is less than PICTURES_AHEAD.
const MIN_SPAN = 8;

class Player {
  root = byId("player");
  panes = [];
  wanted = 0; // The step that was asked for. The displayed step follows as soon as its pictures are decoded.
  shown = 0;
  stride = 1; // How many steps playback moves at a time.
  window = { first: 0, span: 1 }; // The steps that the charts span.

  constructor() {
    byId("play").onclick = () => this.play(!this.playing);
    byId("back").onclick = () => this.seek(this.wanted - 1);
    byId("forward").onclick = () => this.seek(this.wanted + 1);
    byId("zoom-in").onclick = () => this.zoom(1 / 3);
    byId("zoom-out").onclick = () => this.zoom(3);
    byId("scrubber").oninput = ({ target }) => this.seek(target.valueAsNumber);
    byId("speed").onchange = () => this.remember({ now: true });
    byId("step").onfocus = () => this.play(false);
    byId("step").oninput = () => (this.typing = true);
    byId("step").onchange = byId("step").onblur = ({ target }) => {
      if (!this.typing) return;
      this.typing = false;
      this.seek(target.value ? target.valueAsNumber : this.wanted);
    };
    byId("step").addEventListener("keydown", ({ key }) => key === "Enter" && this.root.focus({ preventScroll: true }));
    byId("compare").onchange = ({ target }) => {
      const other = target.value ? [this.comparable[target.value]] : [];
      location.hash = playerAddress([this.panes[0].choice, ...other], this.wanted, SceneView.fields);
    };
    document.addEventListener("pointerdown", () => (this.pointed = true));
    document.addEventListener("keydown", (event) => this.press(event));
  }

  async show(fields) {
    const choices = choicesIn(fields),
      same = playerAddress(choices) === playerAddress(this.choices());
    this.leave();
    this.address = location.hash;
    if (!same || this.version !== site.version) {
      const { turn } = this,
        panes = await Promise.all(choices.map(Pane.open));
      if (turn !== this.turn) return;
      this.install(panes);
    }
    this.active = true;
    document.title = `${this.panes[0].header.run} · episode ${this.panes[0].header.episode} · rollbook`;
    const numbers = (name) => (fields.get(name) ?? "").split("-").map((text) => Math.floor(Number(text)) || 0);
    const [first, span] = numbers("zoom"),
      picks = numbers("views");
    this.views().forEach(({ picker }, at) => (picker.selectedIndex = clamp(picks[at] ?? 0, 0, picker.length - 1)));
    applyPreferences(fields);
    this.setWindow(first, Math.min(span || Infinity, this.last + 1));
    this.seek(Number(fields.get("step")) || 0);
  }

  /** Shows what was added to the episodes, such as frames or notes, or says that they are gone. */
  async refresh() {
    const { panes, turn } = this;
    if (!this.active) return;
    try {
      const headers = await Promise.all(this.choices().map((choice) => source.episode(choice)));
      if (turn !== this.turn || panes.every((pane, at) => pane.accept(headers[at]))) return;
      this.remember({ now: true }); // The address may lag behind the cursor.
      await this.show(currentFields());
    } catch (error) {
      if (turn !== this.turn) return;
      this.play(false);
      complain(new Error(`The database has changed: ${error.message}`));
    }
  }

  install(panes) {
    for (const pane of this.panes) pane.close();
    Object.assign(this, { panes, version: site.version, last: Math.max(...panes.map(({ header }) => header.steps)) });
    replaceKeepingFocus(
      byId("panes"),
      panes.map((pane) => pane.root),
    );
    delete this.root.dataset.step;
    byId("step").max = byId("scrubber").max = this.last;
    byId("steps").textContent = whole(this.last);
    this.listComparable();
    this.markTimeLine();
  }

  listComparable() {
    const [{ related }, other] = this.panes.map((pane) => pane.header),
      isOther = (one) => isSameEpisode(one, other);
    const unlisted = other && !related.some(isOther);
    this.comparable = unlisted
      ? [...related, { run: other.run, episode: other.episode, total: other.total, reasons: [] }]
      : related;
    byId("compare").replaceChildren(new Option("with none", ""), ...episodeOptions(this.comparable));
    byId("compare").value = other ? this.comparable.findIndex(isOther) : "";
  }

  /** A button under the scrubber for each note on a step, and for the step at which a branch left its parent. */
  markTimeLine() {
    const mark = (className, step, text) => {
      const title = `Step ${whole(step)}: ${text}`;
      const button = element("button", { className, title, ariaLabel: title, onclick: () => this.seek(step) });
      button.style.left = `${(100 * step) / (this.last || 1)}%`;
      return button;
    };
    const marks = this.panes.flatMap(({ header: { notes, parent } }) => [
      ...notes.filter(({ step }) => step !== null).map(({ step, text }) => mark("noted", step, text)),
      ...(parent ? [mark("branched", parent.step, "the branch leaves its parent")] : []),
    ]);
    byId("time-marks").replaceChildren(...marks);
  }

  choices() {
    return this.panes.map((pane) => pane.choice);
  }

  views() {
    return this.panes.flatMap((pane) => pane.views);
  }

  /** Stops whatever is under way, so that none of it rewrites the URL of the next page. */
  leave() {
    clearTimeout(this.addressTimer);
    Object.assign(this, { active: false, addressTimer: 0, turn: Symbol() });
    this.play(false);
  }

  replace(pane, choice) {
    location.hash = playerAddress(
      this.panes.map((other) => (other === pane ? choice : other.choice)),
      this.wanted,
      SceneView.fields,
    );
  }

  charts(name) {
    return this.panes.flatMap((pane) => pane.charts).filter((chart) => !name || chart.name === name);
  }

  seek(step) {
    this.wanted = this.position = clamp(Math.round(step), 0, this.last);
    this.update();
  }

  /** Pictures and values change together, and steps that are asked for faster than that are skipped. */
  async update() {
    this.stale = true;
    if (this.busy) return;
    this.busy = true;
    while (this.stale && this.active) {
      this.stale = false;
      const { wanted, panes } = this,
        shows = await Promise.all(panes.map((pane) => pane.prepare(wanted)));
      if (panes !== this.panes || !this.active) continue;
      const { first, span } = this.window;
      if (wanted < first || wanted >= first + span) this.setWindow(wanted - span * (this.playing ? 0.1 : 0.5), span);
      for (const show of shows) show();
      this.root.dataset.step = this.shown = wanted;
      byId("scrubber").value = this.wanted;
      if (!this.typing) byId("step").value = this.wanted;
      this.remember();
    }
    this.busy = false;
  }

  /** Throttled, because a change of the URL costs as much as a picture, and browsers refuse more than a few a second. */
  remember({ now = false } = {}) {
    // After Back, the URL belongs to another page for a moment before the event fires.
    if ((this.addressTimer && !now) || location.hash !== this.address) return;
    clearTimeout(this.addressTimer);
    history.replaceState(history.state, "", this.currentAddress());
    this.address = byId("to-player").href = location.hash;
    const catchUp = () => {
      this.addressTimer = 0;
      if (this.currentAddress() !== this.address) this.remember();
    };
    this.addressTimer = setTimeout(catchUp, this.playing ? 2000 : 350);
  }

  currentAddress() {
    const { first, span } = this.window,
      picks = this.views().map(({ picker }) => picker.selectedIndex);
    const more = {
      zoom: span > this.last ? "" : `${first}-${span}`,
      views: picks.some(Boolean) ? picks.join("-") : "",
      ...preferenceFields(),
    };
    return playerAddress(this.choices(), this.wanted, more);
  }

  setWindow(first, span) {
    this.window = { first: clamp(Math.round(first), 0, this.last + 1 - span), span };
    byId("zoom-out").ariaDisabled = span > this.last;
    byId("zoom-in").ariaDisabled = span <= MIN_SPAN;
    this.redraw();
  }

  redraw() {
    for (const chart of this.charts()) chart.draw();
  }

  zoom(factor) {
    const span = Math.min(Math.max(Math.round(this.window.span * factor), MIN_SPAN), this.last + 1);
    this.setWindow(this.wanted - span / 2, span);
    this.update();
  }

  play(playing) {
    const paused = this.playing && !playing;
    this.playing = byId("play").ariaPressed = playing;
    cancelAnimationFrame(this.animation);
    if (paused && this.active) this.remember({ now: true });
    if (!playing) return;
    if (this.wanted === this.last) this.seek(0);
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
      this.position = Math.min(onTime, Math.max(this.wanted, this.shown + MAX_LAG * this.stride));
      pace.count(seconds, (onTime - this.position) / rate);
      const due = Math.floor(this.position / this.stride) * this.stride;
      if (due > this.wanted) {
        this.wanted = Math.min(due, this.last);
        this.update();
      }
      if (this.wanted === this.last) this.play(false);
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
    const seek = ({ clientX }) => {
      const { left, width } = target.getBoundingClientRect(),
        { first, span } = windowOf();
      this.seek(first + clamp(Math.floor(((clientX - left) / width) * span), 0, span - 1));
    };
    target.onpointerdown = (event) => {
      if (event.button || event.target.matches("button")) return;
      target.setPointerCapture(event.pointerId);
      this.play(false);
      if (event.pointerType !== "touch") seek(event); // A finger may be about to scroll.
    };
    target.onpointerup = target.onpointermove = (event) => target.hasPointerCapture(event.pointerId) && seek(event);
  }

  /** A control that was reached with Tab keeps its own keys. One that was merely clicked does not. */
  press(event) {
    const { key, target } = event;
    if (key === "Tab") this.pointed = false;
    if (!this.active || event.ctrlKey || event.metaKey || event.altKey || target.type === "number") return;
    const owners = key === " " ? "a, button, summary, select, .ghost input" : "select, .opacity input";
    if (!this.pointed && target.matches(owners)) return;
    const stride = event.shiftKey ? 10 : 1;
    const steps = { ArrowLeft: this.wanted - stride, ArrowRight: this.wanted + stride, Home: 0, End: this.last };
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
