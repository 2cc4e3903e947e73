import { ApiError, signIn } from "../api.js";
import { h, render } from "../dom.js";
import { Values, secretField } from "../fields.js";
import { explain, prose } from "../parts.js";

const SPENT_LINK = "this link has been used or has expired; run `towline dashboard` again";

/** @param {Element} root @param {() => void} onSignedIn @param {unknown} linkFailure Why a one-time code was refused. */
export function showLogin(root, onSignedIn, linkFailure) {
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    signIn(new Values(/** @type {HTMLFormElement} */ (event.currentTarget)).text("token")).then(onSignedIn, draw);
  };
  const draw = (/** @type {unknown} */ failure) => {
    const form = h(
      "form.card.stack",
      { onsubmit },
      h("img", { src: "/static/logo.svg", alt: "" }),
      h("h1", "Sign in to Towline"),
      secretField("token", "Token", {
        required: true,
        hint: "An admin gives you one. It is traded for a session, and not kept.",
      }),
      !!failure && h("div.callout.bad", { role: "alert" }, h("p", explain(failure))),
      h("button.button.primary", "Sign in"),
      h("p.muted", prose("Or run `towline dashboard`, which opens this page signed in.")),
    );
    render(root, h("main.login", { key: "login" }, form));
    root.querySelector("input")?.focus();
  };
  document.title = "Sign in · Towline";
  draw(linkFailure instanceof ApiError && linkFailure.status === 401 ? SPENT_LINK : linkFailure);
}
