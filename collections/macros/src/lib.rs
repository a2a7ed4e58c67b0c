//! The `#[delayed]` attribute. Use it through the `tidemill` crate.
#![forbid(unsafe_code)]

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::punctuated::Punctuated;
use syn::{Error, FnArg, ItemFn, MetaNameValue, Pat, ReturnType, Token, Type, parse_quote};

/// Makes a function lazy: it takes plain or delayed values for each argument, and returns a
/// `Delayed`. If its return type is named `Result`, an `Err` fails the job.
///
/// It takes the options `name`, `retries` and `memory`, as in `#[delayed(retries = 2)]`.
#[proc_macro_attribute]
pub fn delayed(
    options: proc_macro::TokenStream,
    item: proc_macro::TokenStream,
) -> proc_macro::TokenStream {
    let options = syn::parse_macro_input!(options with Punctuated::<MetaNameValue, Token![,]>::parse_terminated);
    let function = syn::parse_macro_input!(item as ItemFn);
    expand(&options, function).unwrap_or_else(Error::into_compile_error).into()
}

fn expand(
    options: &Punctuated<MetaNameValue, Token![,]>,
    function: ItemFn,
) -> syn::Result<TokenStream> {
    let ItemFn { attrs, vis, sig, block } = function;
    if sig.asyncness.is_some() || sig.unsafety.is_some() {
        return Err(Error::new_spanned(&sig, "a delayed function cannot be `async` or `unsafe`"));
    }
    if let Some(option) = options
        .iter()
        .find(|o| !["name", "retries", "memory"].iter().any(|known| o.path.is_ident(known)))
    {
        return Err(Error::new_spanned(option, "the options are `name`, `retries` and `memory`"));
    }
    let options = options.iter().map(|MetaNameValue { path, value, .. }| quote!(.#path(#value)));

    let (mut generics, mut parameters, mut arguments) =
        (sig.generics.clone(), Vec::new(), Vec::new());
    for (at, input) in sig.inputs.iter().enumerate() {
        let FnArg::Typed(typed) = input else {
            return Err(Error::new_spanned(input, "a delayed function cannot take `self`"));
        };
        if let Type::Reference(_) = *typed.ty {
            return Err(Error::new_spanned(
                typed,
                "a delayed function owns its arguments; take this by value",
            ));
        }
        let (ty, marker) = (&typed.ty, format_ident!("Via{at}"));
        let name = match &*typed.pat {
            Pat::Ident(plain) if plain.ident != sig.ident => plain.ident.clone(),
            _ => format_ident!("argument{at}"),
        };
        generics.params.push(parse_quote!(#marker));
        parameters.push(quote!(#name: impl ::tidemill::delayed::Arg<#ty, #marker>));
        arguments.push(name);
    }

    let is_result = |ty: &Type| matches!(ty, Type::Path(ty) if ty.path.segments.last().is_some_and(|last| last.ident == "Result"));
    let (output, call) = match &sig.output {
        ReturnType::Default => (quote!(()), quote!(call)),
        ReturnType::Type(_, ty) if is_result(ty) => {
            (quote!(<#ty as ::tidemill::delayed::Fallible>::Ok), quote!(try_call))
        }
        ReturnType::Type(_, ty) => (quote!(#ty), quote!(call)),
    };
    let (name, (_, types, _)) = (&sig.ident, sig.generics.split_for_impl());
    let (types, (generics, _, bounds)) = (types.as_turbofish(), generics.split_for_impl());
    let body = quote_spanned!(name.span()=> ::tidemill::delayed::delayed(#name #types) #(#options)* .#call((#(#arguments,)*)));
    Ok(quote! {
        #(#attrs)*
        #[track_caller]
        #vis fn #name #generics (#(#parameters),*) -> ::tidemill::delayed::Delayed<#output> #bounds {
            #sig #block
            #body
        }
    })
}
