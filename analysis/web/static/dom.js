// Builds elements. The scripts are not modules, which browsers refuse to load from the file system.
"use strict";

/** Children that are strings become text, never markup. Those that are false or null are left out. */
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter((child) => child !== false && child != null));
  return made;
}

function byId(id) {
  return document.getElementById(id);
}

function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Runs one of the page's own files, and gives its element. */
function loadScript(name, hasWorked = () => true) {
  const path = `${SETTINGS.files}/${name}.js`,
    cure = SETTINGS.live ? "Is rollbook serve still running?" : "Copy the report's whole folder again.";
  return new Promise((resolve, reject) => {
    const script = element("script", { src: `${path}?${SETTINGS.stamp}` });
    script.onload = script.onerror = ({ type }) => {
      script.remove();
      if (type === "load" && hasWorked(script)) resolve(script);
      else reject(new Error(`${path} is missing or damaged. ${cure}`));
    };
    document.head.append(script);
  });
}

/** A long name, with places to wrap after its separators, so that it does not wrap inside a number. */
function wrappable(name) {
  return name.split(/(?<=[/_])/).flatMap((part) => [part, element("wbr")]);
}

/** rollbook's messages start in lower case. */
function capitalised(message) {
  return message[0].toUpperCase() + message.slice(1);
}

function notice(...children) {
  return element("p", { className: "notice" }, ...children);
}

/** Shows an error in a box, or hides the box if there is none. A request that the page gave up is no error. */
function showError(box, error) {
  if (error?.name === "AbortError") return;
  box.hidden = !error;
  box.replaceChildren(error?.message ?? "", ...(error?.command ? [" ", error.command] : []));
}

function complain(error) {
  showError(byId("problem"), error);
}

/** Replaces an element's children. The keyboard's focus stays at the same place among its links and controls. */
function replaceKeepingFocus(parent, children) {
  const stops = () => [...parent.querySelectorAll("a[href], button, input, select, summary")];
  const focused = stops().indexOf(document.activeElement);
  parent.replaceChildren(...children);
  stops()[focused]?.focus({ preventScroll: true });
}

/** A rollbook command for one episode, quoted for a POSIX shell. */
function commandFor(name, { run, episode }, ...flags) {
  const quote = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  const words = ["rollbook", name, SETTINGS.database, "--run", run, "--episode", String(episode), ...flags];
  return element("code", { className: "command" }, words.map(quote).join(" "));
}
