// The fragment of the address is all the state that a page has. Its fields are public: docs/report.md lists them.
"use strict";

const SIDES = ["", "2"]; // The endings of the fields of the player's first and second episode.

let fields; // Of the current page. The browser's own address may be a moment behind: see `amend`.
let entry; // Names the page's entry in the browser's history.
let writeTimer;

/** Changes fields in place. A list gives a field several times, and an empty value removes it, unless it is a draft. */
function setFields(target, changes) {
  for (const [name, given] of Object.entries(changes)) {
    const values = [given].flat().filter((value) => value != null && (value !== "" || name === "draft"));
    if (values.length !== 1) target.delete(name);
    for (const value of values) target[values.length === 1 ? "set" : "append"](name, value);
  }
  return target;
}

function addressOf(changes, base = "") {
  return `#${setFields(new URLSearchParams(base), changes)}`;
}

/**
 * The fields that put a choice of a run, an episode and perhaps an agent on one side of the player.
 * A run's id, where it is known, leads to that run even if it is renamed meanwhile.
 */
function choiceFields({ run, runId, episode, agent }, side = "") {
  return { [`run${side}`]: (SETTINGS.live && runId) || run, [`episode${side}`]: episode, [`agent${side}`]: agent };
}

function playerAddress(choice, step) {
  return addressOf({ ...choiceFields(choice), step });
}

/** The address of the table of some runs' episodes. */
function episodesAddress(runs, filters = {}) {
  return addressOf({ page: "episodes", in: runs, ...filters });
}

/** Goes to an address, and resolves once it is shown. */
function navigate(address, { replace = false } = {}) {
  writeAddress();
  if (replace || address === location.hash) history.replaceState(history.state, "", address);
  else history.pushState(null, "", address);
  return route();
}

function changeFields(changes, options) {
  return navigate(addressOf(changes, fields), options);
}

/**
 * Changes fields that need no new data, such as the step. The browser's address follows later, because changing it
 * costs as much as a picture, and browsers refuse more than a few changes a second.
 */
function amend(changes) {
  setFields(fields, changes);
  writeTimer ||= setTimeout(writeAddress, player.playing ? 2000 : 350);
}

function writeAddress() {
  // After Back, the browser is on another entry for a moment before the event comes.
  if (writeTimer && history.state === entry) history.replaceState(entry, "", `#${fields}`);
  writeTimer = clearTimeout(writeTimer);
  if (pageName() !== "overview") byId(`to-${pageName()}`).href = `#${fields}`;
}

function readAddress() {
  if (!history.state) history.replaceState(Math.random(), "");
  [entry, fields] = [history.state, new URLSearchParams(location.hash.slice(1))];
  writeAddress();
}

function pageName() {
  if (fields.has("run")) return "player";
  const name = fields.get("page");
  return name === "episodes" || (SETTINGS.live && ["compare", "sql"].includes(name)) ? name : "overview";
}
