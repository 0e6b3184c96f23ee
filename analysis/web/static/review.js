// Labels and notes from the keyboard, for `rollbook serve --write`.
"use strict";

class Review {
  root = byId("review");
  // Pairs of a run's id and an episode. The list is taken once, since labelling changes what a filter matches.
  queue = JSON.parse(sessionStorage.queue ?? "[]");

  constructor() {
    this.root.hidden = byId("start-review").hidden = false;
    byId("start-review").onclick = () => this.start().catch(complain);
    for (const input of this.root.querySelectorAll("input")) {
      input.value = localStorage[input.id] ?? input.value;
      input.oninput = () => {
        localStorage[input.id] = input.value;
        this.show();
      };
    }
    this.root.onclick = ({ target }) => this.act(target.closest("[data-key]")?.dataset.key);
    byId("note-form").onsubmit = (event) => {
      event.preventDefault();
      this.exclusively(() => this.saveNote());
    };
    this.root.onkeydown = (event) => event.target.matches("input, textarea") && this.type(event);
    document.addEventListener("keydown", (event) => {
      const { key, target, ctrlKey, metaKey, altKey, repeat } = event,
        typing = target.matches("textarea, input:is([type=text], [type=number])");
      if (ctrlKey || metaKey || altKey || typing || (repeat && /\d/.test(key))) return;
      if (pageName() === "episodes" && key === "r") byId("start-review").click();
      else if (player.active && !this.root.hidden && this.act(key.toLowerCase())) event.preventDefault();
    });
  }

  async start() {
    const queue = await source.queue(fields);
    if (!queue.length) throw new Error("No episode matches, so there is nothing to review.");
    this.queue = queue;
    try {
      sessionStorage.queue = JSON.stringify(queue);
    } catch {
      delete sessionStorage.queue; // It is too long to outlast a reload.
    }
    await this.open(0);
  }

  /** The choices' texts, and their values: bools or numbers if all of them are. */
  choices() {
    const texts = byId("label-choices").value.split(",").map((text) => text.trim()).filter(Boolean).slice(0, 9);
    const typed = [/^(true|false)$/, /^-?(0|[1-9]\d{0,14})(\.\d+)?$/].some((form) => texts.every((text) => form.test(text)));
    return texts.map((text) => ({ text, value: typed ? JSON.parse(text) : text }));
  }

  show() {
    this.root.hidden = player.panes.length !== 1; // Of two episodes, nothing would tell which one a key is for.
    if (this.root.hidden) return;
    const { header } = player.panes[0],
      current = new Map(header.annotations).get(byId("label-name").value.trim());
    const button = (key, text, ariaPressed) => {
      const made = element("button", { ariaPressed }, element("kbd", {}, key), ` ${text}`);
      made.dataset.key = key;
      return asItem(made, "label", key);
    };
    replaceKeepingFocus(byId("label-keys"), [
      ...this.choices().map(({ text }, at) => button(String(at + 1), text, text === current)),
      button("0", "none", null),
    ]);
    this.at = this.queue.findIndex(([run, episode]) => run === header.runId && episode === header.episode);
    byId("queue").hidden = this.at < 0;
    byId("queue").querySelector("output").value = `${whole(this.at + 1)} of ${whole(this.queue.length)}`;
    if (!this.noted || !isSameEpisode(this.noted.header, header)) byId("note-form").hidden = true;
  }

  /** Does what a key stands for, and returns whether it stands for anything. */
  act(key) {
    const choice = key === "0" ? { value: null } : this.choices()[key - 1];
    if (choice) this.exclusively(() => this.label(choice));
    else if (key === "j" || key === "k") this.exclusively(() => this.move(key === "j" ? 1 : -1));
    else if (key === "n" || key === "e") this.busy || this.editNote(key === "n");
    else return false;
    return true;
  }

  /** A key that comes before the next episode shows is dropped, so that none is labelled unseen. */
  async exclusively(work) {
    if (this.busy) return;
    this.busy = this.root.ariaBusy = true;
    complain(null);
    await work().catch(complain);
    this.busy = this.root.ariaBusy = null;
  }

  async label({ text, value }) {
    const { header } = player.panes[0],
      name = byId("label-name").value.trim();
    await source.write(header, "annotation", { name, value });
    const hasStayed = player.active && isSameEpisode(player.panes[0].header, header),
      goesOn = hasStayed && value !== null && this.at >= 0,
      isLast = goesOn && !(await this.move(1));
    if (!goesOn || isLast) await render();
    const saved = value === null ? `has no ${name}` : `has the ${name} ${text}`;
    this.tell(header, `${saved}.${isLast ? " It was the last of the list." : ""}`);
  }

  async move(steps) {
    const plays = player.playing || player.step === player.last,
      moved = this.at >= 0 && (await this.open(this.at + steps, steps));
    if (moved && plays && player.active) player.play(true);
    return moved;
  }

  /** Shows the first episode from `at` on that has not been deleted, and returns whether there was one. */
  async open(at, steps = 1) {
    for (; this.queue[at]; at += steps) {
      const [run, episode] = this.queue[at];
      if (!(await source.episode({ run, episode }).catch(unlessGone))) continue;
      await (player.active ? player.open({ run, episode }) : navigate(playerAddress({ run, episode })));
      return true;
    }
    return false;
  }

  editNote(onStep) {
    player.play(false);
    const { header } = player.panes[0],
      form = byId("note-form"),
      step = onStep && header.steps ? Math.min(player.step, header.steps - 1) : null; // The final state is no step.
    this.noted = { header, step };
    form.hidden = false;
    form.querySelector("span").textContent = step === null ? "Note on the episode" : `Note on step ${whole(step)}`;
    form.querySelector("textarea").value = header.notes.find((note) => note.step === step)?.text ?? "";
    form.querySelector("textarea").focus();
  }

  async saveNote() {
    const { header, step } = this.noted,
      text = byId("note-form").querySelector("textarea").value.trim() || null;
    await source.write(header, "note", { text, step });
    this.closeNote();
    await render();
    this.tell(header, `has ${text ? "a" : "no"} note${step === null ? "" : ` on step ${whole(step)}`}.`);
  }

  closeNote() {
    byId("note-form").hidden = true;
    player.root.focus({ preventScroll: true });
  }

  /** What is typed in a box is not for the player. */
  type(event) {
    event.stopPropagation();
    if (event.isComposing || !(event.key === "Escape" || (event.key === "Enter" && !event.shiftKey))) return;
    event.preventDefault();
    if (event.key === "Enter" && event.target.form) event.target.form.requestSubmit();
    else this.closeNote();
  }

  tell({ run, episode }, text) {
    byId("saved").textContent = `Saved: episode ${episode} of ${run} ${text}`;
  }
}
